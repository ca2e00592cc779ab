//! The proxy settings in the environment.
//!
//! reqwest applies them itself. They are read here too, to refuse one that reqwest would silently ignore, and to name
//! the right variable in errors.

use std::error::Error as StdError;

use hyper_util::client::legacy::connect::{HttpConnector, proxy::Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use url::Url;

use super::address::origin;
use crate::error::{Error, ErrorKind, find_cause};
use crate::settings::variable;

/// The error of a CONNECT request to a proxy. hyper-util does not export it by name.
type TunnelError = <Tunnel<HttpConnector> as tower::Service<http::Uri>>::Error;

/// The name of the variable that gives a proxy for the scheme of `url`, if one is set.
pub(super) fn setting_for(url: &Url) -> Option<String> {
    let names = [format!("{}_proxy", url.scheme()), "all_proxy".into()].into_iter();
    names.flat_map(|name| [name.to_ascii_uppercase(), name]).find(|name| variable(name).is_some())
}

/// The proxy in the variable `name`, if it is one that can be used.
fn proxy_url(name: &str) -> Option<Url> {
    let text = variable(name).map(|text| if text.contains("://") { text } else { format!("http://{text}") })?;
    Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && text.parse::<http::Uri>().is_ok())
}

/// The list of hosts that are reached without a proxy.
fn no_proxy() -> String {
    variable("NO_PROXY").or_else(|| variable("no_proxy")).unwrap_or_default()
}

/// Whether `NO_PROXY` has a `*`, which exempts every host.
pub(super) fn are_all_exempt() -> bool {
    no_proxy().split(',').any(|host| host.trim() == "*")
}

/// Whether `NO_PROXY` exempts the host of `url`, by the rules that reqwest applies.
pub(super) fn is_exempt(url: &Url) -> bool {
    // The rules need some usable proxy to say whether they would use it. No request is sent to this one.
    let rules = Matcher::builder().all("http://proxy").no(no_proxy()).build();
    are_all_exempt() || origin(url).parse().is_ok_and(|uri| rules.intercept(&uri).is_none())
}

/// An error if the proxy that is set for the scheme of `url` cannot be used. reqwest would connect without it.
pub(super) fn unusable_setting(url: &Url) -> Option<Error> {
    let name = setting_for(url).filter(|name| proxy_url(name).is_none())?;
    let hint = "write it like http://user:password@host:port; SOCKS is not supported";
    Some(Error::argument(format!("{name} names no usable proxy"), hint))
}

/// Whether `error` stems from a proxy that has answered a CONNECT request with 407.
pub(super) fn wants_credentials(error: &(dyn StdError + 'static)) -> bool {
    matches!(find_cause(error), Some(TunnelError::ProxyAuthRequired))
}

/// The error for a proxy that has answered a request for `subject` at `url` with 407.
pub(super) fn refusal(subject: &str, url: &Url) -> Error {
    let message = format!("the proxy refuses to fetch `{subject}` from {} (HTTP 407)", origin(url));
    let setting = setting_for(url).unwrap_or_else(|| "HTTPS_PROXY".into());
    Error::new(ErrorKind::AccessDenied, message, format!("write {setting} like http://user:password@host:port"))
}

/// The start of the hint for a failure to connect to `url`, if that goes through a proxy.
pub(super) fn connection_hint(url: &Url) -> Option<String> {
    let name = setting_for(url).filter(|_| !is_exempt(url))?;
    let address = origin(&proxy_url(&name)?);
    Some(format!("check the proxy {address} in {name}, or add the host to NO_PROXY; else "))
}
