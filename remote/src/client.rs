//! [`Client`], the entry point, which turns URLs into paths in stores.

use std::sync::Arc;

use crate::error::Result;
use crate::meter::Meter;
use crate::net::link::Link;
use crate::net::session::Session;
use crate::settings::Settings;
use crate::store_path::StorePath;
use crate::stores::{self, Accounts, hub, mount::Mount, s3};

/// Connections, credentials and what has been learnt about the network. Clones share them.
#[derive(Clone)]
pub struct Client {
    session: Session,
    accounts: Arc<Accounts>,
}

impl Client {
    /// A client whose requests are counted on `meter`. This does no I/O.
    pub fn new(settings: Settings, meter: Arc<Meter>) -> Self {
        Self { session: Session::new(settings, meter), accounts: Arc::default() }
    }

    /// This client, which calls `announce` with what the user should know while requests go on, such as that a store
    /// has asked for a pause. The same message may come more than once.
    pub fn with_announcer(&self, announce: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { session: self.session.with_announcer(Arc::new(announce)), accounts: self.accounts.clone() }
    }

    /// A client with its own slots and totals, so that its stalled requests hold up none of this one's. It shares the
    /// connections, the credentials, the pauses and the limit on bandwidth.
    pub fn with_own_link(&self, meter: Arc<Meter>) -> Self {
        Self { session: self.session.with_own_link(meter), accounts: self.accounts.clone() }
    }

    /// The store and the path that `url` names. This sends no request.
    pub async fn locate(&self, url: &str) -> Result<StorePath> {
        let (store, path) = stores::locate(&self.session, &self.accounts, url).await?;
        Ok(StorePath::new(self.session.clone(), store, path))
    }

    /// The absolute `path` on a slow mount, which is to be read as a store is. This does no I/O.
    pub fn mount(&self, path: &str) -> StorePath {
        StorePath::new(self.session.clone(), Arc::new(Mount), path.trim_start_matches('/').into())
    }

    /// Describes where S3 credentials would come from, if anywhere, and the S3 endpoint. This sends no request, and
    /// runs no credential process.
    pub async fn s3_access(&self) -> Result<(Option<String>, String)> {
        let account = s3::Account::get_or_load(&self.accounts.s3, self.session.settings()).await?;
        Ok((account.likely_source.clone(), account.describe()))
    }

    /// Describes which token would be sent to the hub.
    pub fn hub_access(&self) -> &'static str {
        hub::Login::find(self.session.settings()).describe()
    }

    /// The network link that all requests of this client share.
    pub fn link(&self) -> &Arc<Link> {
        self.session.link()
    }
}
