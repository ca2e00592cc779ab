//! The address of a bucket: on AWS, by its rules for host names, and elsewhere below the configured endpoint.
//!
//! The domain of each region comes from the AWS SDK. The host names below it are put together here, since the SDK's
//! crate for S3 has 250,000 lines. The tests compare them with botocore's.

use std::collections::HashMap;
use std::sync::Mutex;

use aws_config::profile::ProfileSet;
use aws_runtime::env_config::property::PropertiesKey;
use aws_sdk_sts::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use futures_util::FutureExt;
use url::{Host, Url};

use super::name::{BucketKind, BucketName, is_host_label};
use crate::error::{Error, Result};
use crate::net::address::{below, origin, parse_endpoint};
use crate::settings::{Settings, variable};
use crate::util::locked;

/// Which of AWS's endpoints are wanted.
#[derive(Clone, Copy)]
pub(super) struct Variant {
    pub fips: bool,
    /// Those that have IPv6 addresses too.
    pub dual_stack: bool,
}

/// Where the requests to all buckets go.
pub(super) struct Endpoint {
    /// `None` for AWS itself.
    pub custom: Option<Url>,
    pub variant: Variant,
    /// Whether the bucket goes into the host name, if the profile says.
    virtual_hosts: Option<bool>,
    /// The domains that have been looked up, by region.
    domains: Mutex<HashMap<String, String>>,
}

impl Endpoint {
    pub fn load(settings: &Settings, profiles: &ProfileSet) -> Result<Self> {
        let dual_stack = s3_setting(profiles, "use_dualstack_endpoint").or(profiles.get("use_dualstack_endpoint"));
        Ok(Self {
            custom: configured(settings, profiles).map(|(url, from)| parse_endpoint(&url, from)).transpose()?,
            variant: Variant {
                fips: switch("AWS_USE_FIPS_ENDPOINT", profiles.get("use_fips_endpoint"))?,
                dual_stack: switch("AWS_USE_DUALSTACK_ENDPOINT", dual_stack)?,
            },
            virtual_hosts: match s3_setting(profiles, "addressing_style") {
                Some("virtual") => Some(true),
                Some("path") => Some(false),
                _ => None,
            },
            domains: Mutex::default(),
        })
    }

    /// What messages call it.
    pub fn describe(&self) -> String {
        match (&self.custom, self.variant) {
            (Some(url), _) => origin(url),
            (None, Variant { fips: false, dual_stack: false }) => "AWS".into(),
            (None, Variant { fips: true, dual_stack: false }) => "AWS (FIPS)".into(),
            (None, Variant { fips: false, dual_stack: true }) => "AWS (dual-stack)".into(),
            (None, Variant { fips: true, dual_stack: true }) => "AWS (FIPS, dual-stack)".into(),
        }
    }

    /// The domain of the partition that `region` is in, such as `amazonaws.com`.
    pub fn domain(&self, region: &str) -> String {
        let look_up = || {
            // All services share the partitions, so this is what follows `sts.REGION.` in the address of STS.
            let params = Params::builder().region(region).build().ok()?;
            let sts = DefaultResolver::new().resolve_endpoint(&params).now_or_never()?.ok()?;
            sts.url().strip_prefix(&format!("https://sts.{region}.")).map(String::from)
        };
        let mut domains = locked(&self.domains);
        domains.entry(region.into()).or_insert_with(|| look_up().unwrap_or("amazonaws.com".into())).clone()
    }

    /// The URL of the encoded `key` in `bucket`.
    ///
    /// An ordinary bucket goes into the host name on AWS, and into the path elsewhere, unless the profile says
    /// otherwise or the store has refused paths.
    pub fn url(&self, bucket: &BucketName, region: &str, refuses_paths: bool, key: &str) -> Result<Url> {
        let invalid = |cause: &str| {
            let message = format!("the bucket `{}` has no valid address: {cause}", bucket.text);
            Error::argument(message, "check its name, the region and the endpoint")
        };
        let mut base = match &self.custom {
            Some(url) => url.clone(),
            None => {
                let host = self.aws_host(&bucket.kind, region)?;
                Url::parse(&format!("https://{host}")).map_err(|error| invalid(&error.to_string()))?
            }
        };
        let label = match &bucket.kind {
            BucketKind::General => {
                // A dot in the name would not match a wildcard certificate.
                let fits_host = is_host_label(&bucket.text) && bucket.text.len() >= 3;
                let by_default = fits_host && (self.custom.is_none() || refuses_paths);
                self.virtual_hosts.unwrap_or(by_default).then(|| bucket.text.clone())
            }
            BucketKind::Directory { .. } => Some(bucket.text.clone()),
            BucketKind::AccessPoint { name, account, .. } => Some(format!("{name}-{account}")),
        };
        match (label, base.host()) {
            (Some(label), Some(Host::Domain(host))) => {
                base.set_host(Some(&format!("{label}.{host}"))).map_err(|error| invalid(&error.to_string()))?;
                Ok(below(&base, key))
            }
            _ if matches!(bucket.kind, BucketKind::AccessPoint { .. }) => {
                Err(invalid("an access point needs an endpoint with a host name"))
            }
            _ if key.is_empty() => Ok(below(&base, &bucket.text)),
            _ => Ok(below(&base, &format!("{}/{key}", bucket.text))),
        }
    }

    /// AWS's host for buckets of this `kind` in `region`, without the bucket's own part.
    fn aws_host(&self, kind: &BucketKind, region: &str) -> Result<String> {
        let domain = self.domain(region);
        if self.variant.fips && domain.ends_with(".cn") {
            let message = format!("S3 has no FIPS endpoint in {region}");
            return Err(Error::argument(message, "set AWS_USE_FIPS_ENDPOINT=false"));
        }
        let fips = if self.variant.fips { "-fips" } else { "" };
        let dual_stack = if self.variant.dual_stack { ".dualstack" } else { "" };
        let service = match kind {
            BucketKind::General => format!("s3{fips}"),
            BucketKind::Directory { zone } => format!("s3express{fips}-{zone}"),
            BucketKind::AccessPoint { .. } => format!("s3-accesspoint{fips}"),
        };
        Ok(format!("{service}{dual_stack}.{region}.{domain}"))
    }
}

/// The setting `name` among those that are nested under `s3 =` in the profile.
fn s3_setting<'a>(profiles: &'a ProfileSet, name: &str) -> Option<&'a str> {
    let mut settings = profiles.get("s3")?.lines().filter_map(|line| line.split_once('='));
    settings.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

/// Whether the variable `name` is true, or else the profile's value for it. A typing error must not turn FIPS off.
fn switch(name: &str, in_profile: Option<&str>) -> Result<bool> {
    match variable(name).as_deref().or(in_profile).map(str::to_ascii_lowercase).as_deref() {
        None | Some("false" | "0") => Ok(false),
        Some("true" | "1") => Ok(true),
        Some(_) => {
            let message = format!("{name}, or its setting in the AWS profile, is neither true nor false");
            Err(Error::argument(message, "write true or false"))
        }
    }
}

/// The configured endpoint, if there is one, and the name of the setting that gave it.
fn configured(settings: &Settings, profiles: &ProfileSet) -> Option<(String, &'static str)> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aws_gets_virtual_hosts_and_custom_endpoints_get_paths() {
        let url = |custom: Option<&str>, virtual_hosts, bucket, region| {
            let custom = custom.map(|text| Url::parse(text).unwrap());
            let variant = Variant { fips: false, dual_stack: false };
            let endpoint = Endpoint { custom, variant, virtual_hosts, domains: Mutex::default() };
            endpoint.url(&BucketName::split(bucket).unwrap().0, region, false, "a/b%20c").unwrap().to_string()
        };
        assert_eq!(url(None, None, "mmm", "eu-west-1"), "https://mmm.s3.eu-west-1.amazonaws.com/a/b%20c");
        assert_eq!(url(None, None, "m.x", "cn-north-1"), "https://s3.cn-north-1.amazonaws.com.cn/m.x/a/b%20c");
        assert_eq!(url(None, Some(false), "mmm", "us-east-1"), "https://s3.us-east-1.amazonaws.com/mmm/a/b%20c");
        assert_eq!(url(Some("http://h:9/s3/"), None, "mmm", "r"), "http://h:9/s3/mmm/a/b%20c");
        assert_eq!(url(Some("http://h:9"), Some(true), "mmm", "r"), "http://mmm.h:9/a/b%20c");
        assert_eq!(url(Some("http://127.0.0.1:9"), Some(true), "mmm", "r"), "http://127.0.0.1:9/mmm/a/b%20c");
    }
}
