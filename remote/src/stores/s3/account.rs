//! The S3 endpoint, region and addressing style, found where the AWS CLI finds them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use aws_config::profile::ProfileSet;
use aws_runtime::env_config::property::PropertiesKey;
use aws_types::os_shim_internal::{Env, Fs};
use tokio::sync::OnceCell;
use url::{Host, Url};

use super::credentials::{Credentials, likely_source};
use crate::error::{Error, Result};
use crate::net::address::{below, encode, origin, parse_endpoint};
use crate::settings::{Settings, variable};
use crate::util::locked;

/// The endpoint and the credentials for all buckets.
pub(crate) struct Account {
    /// `None` for AWS itself.
    endpoint: Option<Url>,
    /// The configured region.
    region: String,
    /// The regions that the store has said its buckets are in, by bucket.
    bucket_regions: Mutex<HashMap<String, String>>,
    /// Whether the bucket goes into the host name, if the profile says.
    virtual_hosts: Option<bool>,
    pub(super) credentials: Credentials,
    pub(super) requester_pays: bool,
    /// Where credentials would come from, going by the settings alone.
    pub likely_source: Option<String>,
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
        let region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
        let region = region.or_else(|| profiles.get("region").map(Into::into)).unwrap_or_else(|| "us-east-1".into());
        if encode(&region) != region {
            return Err(Error::argument(format!("{region:?} is not a region"), "write AWS_REGION like eu-west-1"));
        }
        let style = profiles.get("s3").into_iter().flat_map(str::lines).filter_map(|line| line.split_once('='));
        let virtual_hosts = style.map(|(name, value)| (name.trim(), value.trim())).find_map(|setting| match setting {
            ("addressing_style", "virtual") => Some(true),
            ("addressing_style", "path") => Some(false),
            _ => None,
        });
        Ok(Self {
            endpoint: endpoint(settings, &profiles).map(|(url, from)| parse_endpoint(&url, from)).transpose()?,
            credentials: Credentials::new(settings, &region, &profiles).await,
            likely_source: if settings.anonymous { Some("nowhere, as asked".into()) } else { likely_source(&profiles) },
            requester_pays: settings.requester_pays
                || variable("AWS_REQUEST_PAYER").is_some_and(|who| who == "requester"),
            region,
            bucket_regions: Mutex::default(),
            virtual_hosts,
        })
    }

    /// The endpoint and the region, for messages.
    pub fn describe(&self) -> String {
        format!("{} in {}", self.endpoint.as_ref().map_or("AWS".into(), origin), self.region)
    }

    /// What stands for the endpoint in cache keys. It leaves out the region, since a bucket's name is unique across all
    /// the regions of an AWS partition.
    pub(super) fn identity(&self) -> &str {
        self.endpoint.as_ref().map_or(aws_domain(&self.region), |url| url.as_str().trim_end_matches('/'))
    }

    /// The region to sign requests to `bucket` for.
    pub(super) fn region(&self, bucket: &str) -> String {
        locked(&self.bucket_regions).get(bucket).unwrap_or(&self.region).clone()
    }

    pub(super) fn set_region(&self, bucket: &str, region: &str) {
        locked(&self.bucket_regions).insert(bucket.into(), region.into());
    }

    pub(super) fn url(&self, bucket: &str, region: &str, encoded_key: &str) -> Result<Url> {
        address(self.endpoint.as_ref(), self.virtual_hosts, bucket, region, encoded_key).map_err(|cause| {
            let message = format!("the bucket `{bucket}` has no valid address: {cause}");
            Error::argument(message, "check its name").with_source(cause)
        })
    }
}

/// The configured endpoint, if there is one, and the name of the setting that gave it.
fn endpoint(settings: &Settings, profiles: &ProfileSet) -> Option<(String, &'static str)> {
    if let Some(url) = &settings.endpoint_url {
        return Some((url.clone(), "the endpoint URL"));
    }
    let ignore = variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS");
    let ignore = ignore.as_deref().or(profiles.get("ignore_configured_endpoint_urls"));
    if ignore.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return None;
    }
    let of_service = || {
        let key = PropertiesKey::builder().section_key("services").section_name(profiles.get("services")?);
        profiles.other_sections().get(&key.property_name("s3").sub_property_name("endpoint_url").build().ok()?).cloned()
    };
    let of_profile = || of_service().or_else(|| profiles.get("endpoint_url").map(Into::into));
    let from_variable = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].into_iter().find_map(|n| Some((variable(n)?, n)));
    from_variable.or_else(|| Some((of_profile()?, "the AWS profile's endpoint_url")))
}

fn aws_domain(region: &str) -> &'static str {
    if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
}

/// The URL of the encoded `key` in `bucket`. Unless `virtual_hosts` says otherwise, the bucket goes into the host name
/// on AWS itself, and into the path elsewhere.
fn address(
    endpoint: Option<&Url>,
    virtual_hosts: Option<bool>,
    bucket: &str,
    region: &str,
    key: &str,
) -> std::result::Result<Url, url::ParseError> {
    let aws = || Url::parse(&format!("https://s3.{region}.{}", aws_domain(region)));
    let mut base = endpoint.cloned().map_or_else(aws, Ok)?;
    // A dot in the name would not match AWS's wildcard certificate.
    let fits_host = bucket.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-');
    match base.host() {
        Some(Host::Domain(host)) if virtual_hosts.unwrap_or(endpoint.is_none() && fits_host) => {
            base.set_host(Some(&format!("{bucket}.{host}")))?;
            Ok(below(&base, key))
        }
        _ if key.is_empty() => Ok(below(&base, bucket)),
        _ => Ok(below(&base, &format!("{bucket}/{key}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aws_gets_virtual_hosts_and_custom_endpoints_get_paths() {
        let url = |endpoint: Option<&str>, style, bucket, region| {
            let endpoint = endpoint.map(|text| Url::parse(text).unwrap());
            address(endpoint.as_ref(), style, bucket, region, "a/b%20c").unwrap().to_string()
        };
        assert_eq!(url(None, None, "m", "eu-west-1"), "https://m.s3.eu-west-1.amazonaws.com/a/b%20c");
        assert_eq!(url(None, None, "m.x", "cn-north-1"), "https://s3.cn-north-1.amazonaws.com.cn/m.x/a/b%20c");
        assert_eq!(url(None, Some(false), "m", "us-east-1"), "https://s3.us-east-1.amazonaws.com/m/a/b%20c");
        assert_eq!(url(Some("http://h:9/s3/"), None, "m", "r"), "http://h:9/s3/m/a/b%20c");
        assert_eq!(url(Some("http://h:9"), Some(true), "m", "r"), "http://m.h:9/a/b%20c");
        assert_eq!(url(Some("http://127.0.0.1:9"), Some(true), "m", "r"), "http://127.0.0.1:9/m/a/b%20c");
    }
}
