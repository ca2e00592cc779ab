//! What S3, Google Cloud Storage and Azure have in common: paged listings, and writes.

use async_trait::async_trait;
use http::{HeaderMap, Method};

use super::{Request, Store, check_listing_length, encode};
use crate::payload::Payload;
use crate::reply::date;
use crate::{Checksum, Client, Error, Listing, ObjectInfo, Place, Result};

/// Whose words a bucket takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    S3,
    Google,
    Azure,
}

/// One page of what is directly in a folder.
pub(crate) struct Page {
    pub files: Vec<ObjectInfo>,
    pub folders: Vec<String>,
    pub next: Option<String>,
}

impl Page {
    /// Notes the store's clock, from the headers of the reply that this came in.
    pub fn dated(mut self, reply: &HeaderMap) -> Self {
        let now = Some(date(reply));
        for file in &mut self.files {
            file.seen_at = now;
        }
        self
    }
}

/// Which page of a listing is wanted.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    /// The one that this token leads to, or else the first.
    At(Option<&'a str>),
    /// One that holds only the first name that starts like this.
    Like(&'a str),
}

impl Start<'_> {
    /// The parameters that say so, given a store's names for its token and its page's size.
    pub fn query(self, folder: &str, token_name: &str, size_name: &str) -> String {
        let (start, more) = match self {
            Self::At(token) => ("", token.map(|token| format!("&{token_name}={}", encode(token))).unwrap_or_default()),
            Self::Like(start) => (start, format!("&{size_name}=1")),
        };
        format!("delimiter=%2F&prefix={}{}{more}", encode(folder), encode(start))
    }
}

#[async_trait]
pub(crate) trait Bucket: Store {
    fn dialect(&self) -> Dialect;

    async fn page(&self, client: &Client, folder: &str, from: Start<'_>) -> Result<Page>;

    /// Addresses one attempt at any request about the object `path`, or with an empty one about the bucket.
    async fn address(
        &self,
        path: &str,
        query: Option<&str>,
        headers: HeaderMap,
        write: Option<(Method, Payload)>,
    ) -> Result<Request>;

    /// The headers that name the object `path` as the source of a copy, if the store copies parts.
    async fn copy_source(&self, path: &str) -> Result<Option<HeaderMap>>;

    /// Asks for the checksum of the version `info` of the object at `file`. `None` if it has none, or that is refused.
    async fn checksum(&self, _file: &Place, _info: &ObjectInfo) -> Result<Option<Checksum>> {
        Ok(None)
    }

    /// Asks where each of the `count` parts of that version ends.
    async fn part_ends(&self, _file: &Place, _info: &ObjectInfo, _count: u64) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }

    /// Whether a listing of multipart uploads takes a folder for its prefix, as far as its replies have shown.
    fn lists_uploads_by_prefix(&self) -> bool {
        true
    }
}

/// The bucket's name and the key in `bucket/key`. As in the makers' tools, the key is taken as it is typed.
pub(super) fn split<'a>(scheme: &str, text: &'a str) -> Result<(&'a str, &'a str)> {
    let (name, key) = text.split_once('/').unwrap_or((text, ""));
    if name.trim_matches('.').is_empty() || encode(name) != name {
        let message = format!("the {scheme}:// URL has no valid bucket name");
        return Err(Error::argument(message, format!("write it like {scheme}://bucket/folder/")));
    }
    Ok((name, key))
}

/// The name of `key` in `folder`, if it lies directly there.
pub(super) fn name_in(folder: &str, key: &str) -> Option<String> {
    key.strip_prefix(folder).filter(|name| !name.is_empty() && !name.contains('/')).map(String::from)
}

/// A listing that has the file `name` if there is one, however large the folder is. `None` if that cannot be told.
pub(crate) async fn look_up(bucket: &dyn Bucket, client: &Client, folder: &str, name: &str) -> Result<Option<Listing>> {
    let Page { mut files, folders, next } = bucket.page(client, folder, Start::Like(name)).await?;
    let is_undecided = files.is_empty() && folders.is_empty() && next.is_some();
    files.retain(|info| info.name == name);
    Ok((!is_undecided).then_some(Listing { files, folders: Vec::new() }))
}

/// `None` if listing is forbidden, or, unless it `is_patient`, takes more than one request.
pub(crate) async fn list(
    bucket: &dyn Bucket,
    client: &Client,
    folder: &str,
    is_patient: bool,
) -> Result<Option<Listing>> {
    let (mut token, mut found, mut seen) = (None, Listing::default(), 0);
    loop {
        let page = match bucket.page(client, folder, Start::At(token.as_deref())).await {
            // Many policies allow reading and not listing.
            Err(error) if error.forbidden => return Ok(None),
            page => page?,
        };
        seen += (page.files.len() + page.folders.len()).max(10);
        check_listing_length(seen, &bucket.display(folder))?;
        found.files.extend(page.files);
        found.folders.extend(page.folders);
        match page.next {
            Some(_) if !is_patient => return Ok(None),
            Some(next) => token = Some(next),
            None => return Ok(Some(found)),
        }
    }
}
