//! The login that `docker login` or `oras login` has saved for a registry, in a file or with a credential helper.

use std::io::ErrorKind::NotFound;
use std::path::PathBuf;
use std::time::Duration;

use docker_credential::{CredentialRetrievalError, DockerCredential, get_credential_from_reader};
use serde_json::Value;
use tokio::task::{JoinHandle, spawn_blocking};

use super::address::{DOCKER_HUB_LOGIN, RegistryHost};
use crate::printable::printable;
use crate::settings::{Settings, variable};

/// How long a credential helper may take. Those of the clouds make a request or two.
const HELPER_TIMEOUT: Duration = Duration::from_secs(20);

/// A login, if there is one.
pub(super) struct Credentials {
    pub secret: Option<DockerCredential>,
    /// Where it is from, or why there is none, for messages.
    pub description: String,
}

/// Looks the login of one registry up, each time anew.
#[derive(Default)]
pub(super) struct Lookup {
    /// One that has outlasted its wait. The next waits for it, so that a helper that hangs is not started again.
    under_way: Option<JoinHandle<Credentials>>,
}

impl Lookup {
    /// A broken configuration is no error here, since a public model needs none.
    pub async fn run(&mut self, settings: &Settings, host: &RegistryHost) -> Credentials {
        if settings.anonymous {
            return Credentials::none("requests are to be anonymous");
        }
        let folder = variable("DOCKER_CONFIG").map(PathBuf::from);
        let Some(folder) = folder.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
            return Credentials::none("neither HOME nor DOCKER_CONFIG is set");
        };
        let name = host.login_name().to_owned();
        let read = move || Credentials::read(folder.join("config.json"), &name);
        let lookup = self.under_way.get_or_insert_with(|| spawn_blocking(read));
        let Ok(found) = tokio::time::timeout(HELPER_TIMEOUT, lookup).await else {
            return Credentials::none(&format!("Docker's credential helper has not answered in {HELPER_TIMEOUT:?}"));
        };
        self.under_way = None;
        found.expect("the lookup does not panic")
    }
}

/// Docker's configuration in the form that the library expects. Other tools write empty fields, and call Docker Hub by
/// its short name.
fn tidied(text: &str) -> Option<String> {
    let mut config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
    config.as_object_mut()?.retain(|_, value| value != "");
    if let Some(Value::Object(logins)) = config.get_mut("auths") {
        for login in logins.values_mut().filter_map(Value::as_object_mut) {
            login.retain(|_, value| value != "");
        }
        if let Some(login) = ["docker.io", "index.docker.io"].iter().find_map(|name| logins.get(*name)).cloned() {
            logins.entry(DOCKER_HUB_LOGIN).or_insert(login);
        }
    }
    Some(config.to_string())
}

impl Credentials {
    fn none(why: &str) -> Self {
        Self { secret: None, description: format!("no login, since {why}") }
    }

    fn read(path: PathBuf, host: &str) -> Self {
        let shown = printable(&path.display().to_string());
        let text = match std::fs::read_to_string(&path) {
            Ok(text) => text,
            Err(error) if error.kind() == NotFound => return Self::none(&format!("there is no `{shown}`")),
            Err(error) => return Self::none(&format!("`{shown}` cannot be read: {error}")),
        };
        let why = match get_credential_from_reader(tidied(&text).unwrap_or_default().as_bytes(), host) {
            Ok(secret) => return Self { secret: Some(secret), description: format!("the login by `{shown}`") },
            Err(CredentialRetrievalError::NoCredentialConfigured) => format!("`{shown}` has none for this registry"),
            // What a helper prints is not shown, since it may hold the secret.
            Err(CredentialRetrievalError::HelperFailure { helper, .. }) => {
                format!("`{}` has none for this registry, or has failed", printable(&helper))
            }
            Err(CredentialRetrievalError::HelperCommunicationError) => {
                format!("the credential helper that `{shown}` names cannot be run")
            }
            Err(CredentialRetrievalError::MalformedHelperResponse) => {
                format!("the credential helper that `{shown}` names gives an answer that cannot be read")
            }
            Err(_) => format!("`{shown}` is not valid"),
        };
        Self::none(&why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_as_other_tools_write_it() {
        for text in [
            r#"{"auths": {"docker.io": {"auth": "YW5uOnB3", "identitytoken": ""}}}"#,
            "\u{feff}{\"credsStore\": \"\", \"auths\": {\"https://index.docker.io/v1/\": {\"auth\": \"YW5uOnB3\"}}}",
            r#"{"auths": {"index.docker.io": {"auth": "", "username": "ann", "password": "pw"}}}"#,
        ] {
            let found = get_credential_from_reader(tidied(text).unwrap().as_bytes(), DOCKER_HUB_LOGIN);
            assert_eq!(found, Ok(DockerCredential::UsernamePassword("ann".into(), "pw".into())), "{text}");
        }
    }
}
