//! A storage account's endpoint and credentials, from the variables that Azure's own tools read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use http::StatusCode;
use object_store::azure::{AzureConfigKey as Setting, AzureCredential, MicrosoftAzureBuilder};
use tokio::sync::OnceCell;
use url::Url;

use crate::error::{Error, ErrorKind, Result};
use crate::net::address::{encode, parse_endpoint};
use crate::settings::{Settings, variable};
use crate::stores::platform;
use crate::stores::tokens::{Connector, Issuer, Tokens, no_retries};

pub(super) const HINT: &str = "set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or AZURE_STORAGE_CONNECTION_STRING, or \
                               after `az login` AZURE_USE_AZURE_CLI=1; a public container needs --anonymous";
const MANAGED: &str = "the managed identity";
/// How the metadata service answers while it starts or is updated.
const METADATA_NOT_READY: &[StatusCode] = &[StatusCode::NOT_FOUND, StatusCode::GONE];
/// How long a signature lasts that lets Azure read the source of a copy.
const COPY_SIGNATURE_LIFE: Duration = Duration::from_secs(3600);
/// The variables that describe an identity, with object_store's setting for each.
const IDENTITY: [(&str, Setting); 6] = [
    ("AZURE_CLIENT_ID", Setting::ClientId),
    ("AZURE_CLIENT_SECRET", Setting::ClientSecret),
    ("AZURE_TENANT_ID", Setting::AuthorityId),
    ("AZURE_AUTHORITY_HOST", Setting::AuthorityHost),
    ("AZURE_FEDERATED_TOKEN_FILE", Setting::FederatedTokenFile),
    ("IDENTITY_ENDPOINT", Setting::MsiEndpoint),
];

/// A storage account.
pub(crate) struct Account {
    pub(super) name: String,
    pub(super) endpoint: Url,
    /// `None` for anonymous access.
    pub(super) tokens: Option<Tokens<AzureCredential>>,
    /// The account's key, if it is known.
    key: Option<hmac::Key>,
}

/// The parts of `AZURE_STORAGE_CONNECTION_STRING`, by their names in lower case.
struct ConnectionString(HashMap<String, String>);

impl ConnectionString {
    fn from_environment() -> Self {
        let text = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
        let parts = text.trim_matches('"').split(';').filter_map(|part| part.split_once('='));
        Self(parts.map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().into())).collect())
    }

    fn get(&self, part: &str) -> Option<&str> {
        self.0.get(part).map(String::as_str)
    }

    /// The value of `part`, or else that of the first of `variables` that is set.
    fn get_or_variable(&self, part: &str, variables: &[&str]) -> Option<String> {
        self.get(part).map(String::from).or_else(|| variables.iter().find_map(|name| variable(name)))
    }

    fn uses_emulator(&self) -> bool {
        self.get("usedevelopmentstorage").is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }
}

impl Account {
    /// The account in `cell`, which is loaded from the settings and the environment if this is its first use.
    pub async fn get_or_load(cell: &OnceCell<Arc<Self>>, settings: &Settings) -> Result<Arc<Self>> {
        cell.get_or_try_init(async || Self::load(settings).map(Arc::new)).await.cloned()
    }

    fn load(settings: &Settings) -> Result<Self> {
        let connection = ConnectionString::from_environment();
        let (name, endpoint) = find_name_and_endpoint(&connection)?;
        let builder = MicrosoftAzureBuilder::new()
            .with_account(&name)
            .with_container_name("any")
            .with_endpoint(endpoint.to_string())
            .with_use_emulator(connection.uses_emulator())
            .with_retry(no_retries());

        let key = connection.get_or_variable("accountkey", &["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"]);
        let (source, builder) = if let Some(key) = &key {
            ("the account's key", builder.with_config(Setting::AccessKey, key))
        } else if let Some(sas) = connection.get_or_variable("sharedaccesssignature", &["AZURE_STORAGE_SAS_TOKEN"]) {
            ("the SAS token", builder.with_config(Setting::SasKey, sas))
        } else if let Some(token) = variable("AZURE_STORAGE_TOKEN") {
            ("AZURE_STORAGE_TOKEN", builder.with_config(Setting::Token, token))
        } else if connection.uses_emulator() {
            ("the emulator's key", builder)
        } else {
            with_identity(builder)
        };
        let issuer = if source == MANAGED {
            Issuer::metadata(variable("IDENTITY_ENDPOINT").is_some() || platform::is_azure())
        } else {
            Issuer::Configured
        };
        // Other clouds have a metadata server at the same address, whose 404 is final.
        let not_ready = if issuer == Issuer::Metadata { METADATA_NOT_READY } else { &[] };
        let builder = builder.with_http_connector(Connector::waiting_out(not_ready));
        let tokens = if settings.anonymous {
            None
        } else {
            let make = move || Some(builder.clone().build().ok()?.credentials().clone());
            let unusable = || Error::new(ErrorKind::AccessDenied, format!("{source} for Azure cannot be read"), HINT);
            Some(Tokens::new(source, HINT, issuer, make).ok_or_else(unusable)?)
        };
        let key = key.and_then(|key| BASE64.decode(key).ok()).map(|key| hmac::Key::new(hmac::HMAC_SHA256, &key));
        Ok(Self { name, endpoint, tokens, key })
    }

    /// The query parameters that let their bearer read the blob `path` of `container` for a while. `None` unless the
    /// account's key is known.
    ///
    /// object_store can make these too, but it signs the percent-encoded path, which Azure refuses.
    pub(super) fn read_signature(&self, container: &str, path: &str) -> Option<[(&'static str, String); 5]> {
        let version = "2020-12-06";
        let until = humantime::format_rfc3339_seconds(SystemTime::now() + COPY_SIGNATURE_LIFE).to_string();
        let text = format!("r\n\n{until}\n/blob/{}/{container}/{path}\n\n\n\n{version}\nb\n\n\n\n\n\n\n", self.name);
        let signature = BASE64.encode(hmac::sign(self.key.as_ref()?, text.as_bytes()));
        Some([("sv", version.into()), ("sp", "r".into()), ("sr", "b".into()), ("se", until), ("sig", signature)])
    }
}

/// The account's name and its endpoint. If only one of them is set, the other is derived from it.
fn find_name_and_endpoint(connection: &ConnectionString) -> Result<(String, Url)> {
    let parse = |text: &str| parse_endpoint(text, "Azure's blob endpoint");
    let endpoint = match connection.get_or_variable("blobendpoint", &["AZURE_STORAGE_ENDPOINT"]) {
        Some(text) => Some(parse(&text)?),
        None if connection.uses_emulator() => Some(parse("http://127.0.0.1:10000/devstoreaccount1")?),
        None => None,
    };
    let name = connection.get_or_variable("accountname", &["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]);
    let name = name.or_else(|| account_in(endpoint.as_ref()?).map(String::from));
    let Some(name) = name.filter(|name| encode(name) == *name) else {
        let hint = "set AZURE_STORAGE_ACCOUNT, or a connection string";
        return Err(Error::argument("no Azure storage account is named", hint));
    };
    let endpoint = match endpoint {
        Some(endpoint) => endpoint,
        None => {
            let scheme = connection.get("defaultendpointsprotocol").unwrap_or("https");
            let domain = connection.get("endpointsuffix").unwrap_or("core.windows.net");
            parse(&format!("{scheme}://{name}.blob.{domain}"))?
        }
    };
    Ok((name, endpoint))
}

/// The account's name in `endpoint`. An emulator has it in the path, and Azure itself in the host's name.
fn account_in(endpoint: &Url) -> Option<&str> {
    let in_host = endpoint.host_str()?.split('.').next();
    endpoint.path().split('/').nth(1).filter(|name| !name.is_empty()).or(in_host)
}

/// Sets `builder` up for the identity that the environment describes. Also returns what messages call that identity.
fn with_identity(builder: MicrosoftAzureBuilder) -> (&'static str, MicrosoftAzureBuilder) {
    let is_on = |name: &str| variable(name).is_some_and(|value| !["0", "false"].contains(&&*value.to_lowercase()));
    let (source, kind) = if is_on("AZURE_USE_AZURE_CLI") {
        ("the Azure CLI", "azure_cli")
    } else if is_on("AZURE_CLIENT_SECRET") {
        ("the service principal", "client_secret")
    } else if is_on("AZURE_FEDERATED_TOKEN_FILE") {
        ("the workload identity", "workload_identity")
    } else {
        (MANAGED, "managed_identity")
    };
    let mut builder = builder.with_config(Setting::CredentialType, kind);
    for (name, setting) in IDENTITY {
        if let Some(value) = variable(name) {
            builder = builder.with_config(setting, value.trim_end_matches('/'));
        }
    }
    (source, builder)
}
