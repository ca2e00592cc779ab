//! The parts of an `oci://` URL: `host/repository[:tag][@digest][/path]`.

use url::{Host, Url};

use crate::error::{Error, Result};

/// The name under which Docker's tools keep the login for Docker Hub.
pub(super) const DOCKER_HUB_LOGIN: &str = "https://index.docker.io/v1/";
const LONGEST_NAME: usize = 255;
const LONGEST_TAG: usize = 128;

/// One tag or digest of a repository.
#[derive(Clone)]
pub(crate) struct Reference {
    pub host: RegistryHost,
    pub repository: String,
    /// A tag, or a digest with its `sha256:`.
    pub name: String,
}

/// A registry's host and port, in lower case.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct RegistryHost(String);

impl RegistryHost {
    fn parse(text: &str) -> Option<Self> {
        let host = match text.to_ascii_lowercase().as_str() {
            "index.docker.io" | "registry-1.docker.io" => "docker.io".into(),
            other => other.to_owned(),
        };
        let is_plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
        (is_plain && Url::parse(&format!("https://{host}")).is_ok()).then_some(Self(host))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn is_docker_hub(&self) -> bool {
        self.0 == "docker.io"
    }

    /// Where its API is, if it speaks `scheme`.
    pub fn url(&self, scheme: &str) -> Url {
        let host = if self.is_docker_hub() { "registry-1.docker.io" } else { &self.0 };
        Url::parse(&format!("{scheme}://{host}")).expect("the host has been parsed before")
    }

    /// What Docker's configuration and its credential helpers call it.
    pub fn login_name(&self) -> &str {
        if self.is_docker_hub() { DOCKER_HUB_LOGIN } else { &self.0 }
    }
}

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// The hexadecimal digits of `digest`, if it is a SHA-256 as registries write one.
pub(crate) fn sha256_of(digest: &str) -> Option<&str> {
    let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    digest.strip_prefix("sha256:").filter(|hex| hex.len() == 64 && hex.bytes().all(is_digit))
}

fn is_repository(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_component = |part: &str| {
        part.starts_with(is_plain) && part.ends_with(is_plain) && part.chars().all(|c| is_plain(c) || "._-".contains(c))
    };
    name.len() <= LONGEST_NAME && name.split('/').all(is_component)
}

fn is_tag(tag: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    tag.len() <= LONGEST_TAG && tag.starts_with(is_word) && tag.chars().all(|c| is_word(c) || ".-".contains(c))
}

impl Reference {
    /// Parses `text`, which is a URL without its `oci://`. Also returns the path, which only follows a tag or a digest.
    /// Errors do not repeat the text, since it may hold a password.
    pub fn parse(text: &str) -> Result<(Self, String)> {
        let invalid = |why: &str| {
            let hint = "write it like oci://registry.example.com/team/llama:v1; log in with `docker login`";
            Error::argument(format!("the oci:// URL is not valid: {why}"), hint)
        };
        let (host, rest) = text.split_once('/').ok_or_else(|| invalid("it needs a host and a repository"))?;
        if host.contains('@') {
            return Err(invalid("it has a login in it"));
        }
        let host = RegistryHost::parse(host).ok_or_else(|| invalid("its host or its port is wrong"))?;
        let (repository, rest) = rest.split_at(rest.find([':', '@']).unwrap_or(rest.len()));
        let repository = if rest.is_empty() { repository.trim_end_matches('/') } else { repository };
        if !is_repository(repository) {
            return Err(invalid("a repository's name has only lower-case letters and digits, with `._-/` between"));
        }
        let (version, path) = rest.split_once('/').unwrap_or((rest, ""));
        // Of a tag and a digest together, the digest counts, as it does for Docker.
        let name = match (version.split_once('@'), version.strip_prefix(':')) {
            (Some((_, digest)), _) if sha256_of(digest).is_some() => digest,
            (Some(_), _) => return Err(invalid("a digest is `sha256:` and 64 hexadecimal digits")),
            (None, Some(tag)) if is_tag(tag) => tag,
            (None, Some(_)) => return Err(invalid("a tag has 1 to 128 letters, digits and `._-`")),
            (None, None) => "latest",
        };
        let library = if host.is_docker_hub() && !repository.contains('/') { "library/" } else { "" };
        Ok((Self { host, repository: format!("{library}{repository}"), name: name.into() }, path.into()))
    }

    pub fn is_digest(&self) -> bool {
        sha256_of(&self.name).is_some()
    }

    /// The URL of the repository, without the tag.
    pub fn repository_url(&self) -> String {
        format!("oci://{}/{}", self.host.as_str(), self.repository)
    }

    /// The URL of `path` in it.
    pub fn url(&self, path: &str) -> String {
        let mark = if self.is_digest() { '@' } else { ':' };
        let slash = if path.is_empty() { "" } else { "/" };
        format!("{}{mark}{}{slash}{path}", self.repository_url(), self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_shown_with_its_tag_or_its_digest() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        for (text, shown) in [
            ("Host:5000/team/llama", "host:5000/team/llama:latest"),
            ("host/llama/", "host/llama:latest"),
            ("[::1]:5000/llama:V1.0/sub/a:b@c", "[::1]:5000/llama:V1.0/sub/a:b@c"),
            ("index.docker.io/llama:v1/", "docker.io/library/llama:v1"),
            (&format!("host/llama:v1@{digest}/a"), &format!("host/llama@{digest}/a")),
        ] {
            let (reference, path) = Reference::parse(text).unwrap();
            assert_eq!(reference.url(&path), format!("oci://{shown}"));
        }
    }

    #[test]
    fn a_wrong_url_is_refused_and_not_repeated() {
        let wrong = ["secret", "ann:secret@host/m", "ann:se/cret@host/m", "host/Secret", "host//secret", "h/secret:"];
        for text in wrong.into_iter().chain(["h/m@sha256:secret", "h/../secret", "h?secret/m", "h/m:-secret", "/m"]) {
            let error = Reference::parse(text).err().expect(text);
            assert!(!error.message.to_lowercase().contains("cret"), "{}", error.message);
        }
    }
}
