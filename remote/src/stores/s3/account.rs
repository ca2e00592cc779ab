//! What all S3 buckets share, found where the AWS CLI finds it, and what has been learnt about each bucket.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use aws_types::os_shim_internal::{Env, Fs};
use tokio::sync::OnceCell;

use super::credentials::{Credentials, likely_source};
use super::encryption::Encryption;
use super::endpoint::Endpoint;
use super::express::ExpressSessions;
use super::region::HomeRegion;
use crate::error::{Error, Result};
use crate::settings::{Settings, variable};
use crate::util::locked;

/// The endpoint, the credentials and the encryption for all buckets.
pub(crate) struct Account {
    pub(super) endpoint: Endpoint,
    pub(super) home_region: Arc<HomeRegion>,
    pub(super) credentials: Credentials,
    pub(super) encryption: Encryption,
    pub(super) requester_pays: bool,
    /// Where credentials would come from, going by the settings alone.
    pub likely_source: Option<String>,
    /// By the bucket's name.
    buckets: Mutex<HashMap<String, Arc<BucketState>>>,
}

/// What the store's replies have shown about one bucket.
#[derive(Default)]
pub(super) struct BucketState {
    /// The region that the store has said it is in.
    pub region: Mutex<Option<String>>,
    /// Whether its name must be in the host name, and not in the path.
    pub refuses_paths: AtomicBool,
    /// Whether uploads need a `Content-MD5`, as they do under Object Lock. Other buckets are spared the second hash.
    pub needs_md5: AtomicBool,
    /// Only a directory bucket has any.
    pub sessions: ExpressSessions,
}

impl Account {
    /// The account in `cell`, which is loaded from the settings and the environment if this is its first use.
    pub async fn get_or_load(cell: &OnceCell<Arc<Self>>, settings: &Settings) -> Result<Arc<Self>> {
        cell.get_or_try_init(async || Self::load(settings).await.map(Arc::new)).await.cloned()
    }

    async fn load(settings: &Settings) -> Result<Self> {
        let loaded = aws_config::profile::load(&Fs::real(), &Env::real(), &Default::default(), None).await;
        // The parser's own error is not kept, since it may quote a line that holds a key.
        let broken = |_| {
            let hint = "check them with `aws configure list`; they must be UTF-8 without a byte-order mark";
            Error::argument("the AWS config or credentials file cannot be parsed", hint)
        };
        let profiles = loaded.map_err(broken)?;
        if let Some(name) = variable("AWS_PROFILE").filter(|name| profiles.get_profile(name).is_none()) {
            return Err(Error::argument(format!("the AWS profile `{name}` does not exist"), "check AWS_PROFILE"));
        }
        let endpoint = Endpoint::load(settings, &profiles)?;
        let home_region = Arc::new(HomeRegion::load(&profiles, endpoint.custom.is_none())?);
        Ok(Self {
            encryption: Encryption::load(&settings.s3_writes, endpoint.custom.as_ref())?,
            credentials: Credentials::new(settings, home_region.clone(), endpoint.variant, &profiles).await,
            likely_source: if settings.anonymous { Some("nowhere, as asked".into()) } else { likely_source(&profiles) },
            requester_pays: settings.requester_pays
                || variable("AWS_REQUEST_PAYER").is_some_and(|who| who == "requester"),
            endpoint,
            home_region,
            buckets: Mutex::default(),
        })
    }

    /// The endpoint and the region, for messages.
    pub fn describe(&self) -> String {
        format!("{} in {}", self.endpoint.describe(), self.home_region.if_known().unwrap_or("this instance's region"))
    }

    /// What stands for the endpoint in cache keys. It leaves out the region, since a bucket's name is unique across all
    /// the regions of an AWS partition. It depends on the settings alone, so it is the same offline.
    pub(super) fn identity(&self) -> String {
        match &self.endpoint.custom {
            Some(url) => url.as_str().trim_end_matches('/').into(),
            None => self.endpoint.domain(&self.home_region.configured),
        }
    }

    pub(super) fn bucket_state(&self, bucket: &str) -> Arc<BucketState> {
        locked(&self.buckets).entry(bucket.into()).or_default().clone()
    }
}
