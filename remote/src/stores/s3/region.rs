//! The region that requests go to first: the configured one, or else that of this EC2 instance.

use aws_config::imds;
use aws_config::profile::ProfileSet;
use aws_config::provider_config::ProviderConfig;
use tokio::sync::OnceCell;

use super::name::is_host_label;
use crate::error::{Error, Result};
use crate::net::address::encode;
use crate::settings::variable;
use crate::stores::platform;

const DEFAULT: &str = "us-east-1";

pub(super) struct HomeRegion {
    /// The region by the settings alone.
    pub configured: String,
    /// Unset while instance metadata is still to be asked. That waits for the first request, so that work on the cache
    /// alone needs no network.
    found: OnceCell<String>,
}

impl HomeRegion {
    /// The instance's region counts only if requests go to AWS itself, which `is_aws` says.
    pub fn load(profiles: &ProfileSet, is_aws: bool) -> Result<Self> {
        let named = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
        let named = named.or_else(|| profiles.get("region").map(Into::into));
        let asks_instance = named.is_none() && is_aws && has_instance_metadata(profiles);
        let configured = named.unwrap_or_else(|| DEFAULT.into());
        if encode(&configured) != configured {
            return Err(Error::argument(format!("{configured:?} is not a region"), "write AWS_REGION like eu-west-1"));
        }
        Ok(Self { found: OnceCell::new_with((!asks_instance).then(|| configured.clone())), configured })
    }

    pub async fn get(&self) -> &str {
        self.found.get_or_init(async || of_instance().await.unwrap_or_else(|| DEFAULT.into())).await
    }

    /// The region, unless instance metadata is still to be asked.
    pub fn if_known(&self) -> Option<&str> {
        self.found.get().map(String::as_str)
    }
}

pub(super) fn is_instance_metadata_disabled() -> bool {
    variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Whether there is a sign that instance metadata would answer.
fn has_instance_metadata(profiles: &ProfileSet) -> bool {
    let is_set = |key: &str| profiles.get(key).is_some() || variable(&format!("AWS_{}", key.to_uppercase())).is_some();
    let is_configured = is_set("ec2_metadata_service_endpoint") || is_set("ec2_metadata_service_endpoint_mode");
    !is_instance_metadata_disabled() && (is_configured || platform::is_ec2())
}

async fn of_instance() -> Option<String> {
    // Each attempt has a second, and a container that is too many hops away never gets an answer.
    let client = imds::Client::builder().configure(&ProviderConfig::without_region()).max_attempts(2).build();
    let region = String::from(client.get("/latest/meta-data/placement/region").await.ok()?);
    is_host_label(&region).then_some(region)
}
