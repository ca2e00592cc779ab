//! What S3, Google Cloud Storage and Azure have in common: the form of their URLs, and listings in pages.

use super::store::{Bucket, Page, Prefixes, WhichPage, check_listing_length};
use crate::error::{Error, Result};
use crate::net::address::encode;
use crate::net::session::Session;
use crate::version::Listing;

/// How many pages a listing may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pages {
    All,
    /// Give up if there is a second.
    OnlyOne,
}

/// Splits `bucket/key`, from a URL of this `scheme`. As in the clouds' own tools, the key is not percent-decoded.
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

/// A listing that holds the file `name` if `folder` has it, in one request however large the folder is. `None` if the
/// store's answer leaves that open.
pub(crate) async fn look_up(
    bucket: &dyn Bucket,
    session: &Session,
    folder: &str,
    name: &str,
) -> Result<Option<Listing>> {
    let is_sorted = bucket.prefixes() != Prefixes::OnlyFolders;
    let which = if is_sorted { WhichPage::OneName(name) } else { WhichPage::First };
    let Page { mut files, folders, next } = bucket.page(session, folder, which).await?;
    // A store may send an empty page that is not the last.
    let may_come_later = next.is_some() && (!is_sorted || (files.is_empty() && folders.is_empty()));
    files.retain(|info| info.name == name);
    if files.is_empty() && may_come_later {
        return Ok(None);
    }
    Ok(Some(Listing { files, folders: Vec::new() }))
}

/// Lists what is directly in `folder`. `None` if listing is not permitted, or takes more `pages` than are allowed.
pub(crate) async fn list(
    bucket: &dyn Bucket,
    session: &Session,
    folder: &str,
    pages: Pages,
) -> Result<Option<Listing>> {
    let mut listing = Listing::default();
    let mut token = None::<String>;
    let mut length = 0;
    loop {
        let which = token.as_deref().map_or(WhichPage::First, WhichPage::Next);
        let page = match bucket.page(session, folder, which).await {
            // Many policies allow reading but not listing.
            Err(error) if error.lacks_permission => return Ok(None),
            page => page?,
        };
        // Each page counts for at least ten names, so that an endless run of empty pages fails too.
        length += (page.files.len() + page.folders.len()).max(10);
        check_listing_length(length, &bucket.display(folder))?;
        listing.files.extend(page.files);
        listing.folders.extend(page.folders);
        match page.next {
            Some(_) if pages == Pages::OnlyOne => return Ok(None),
            Some(next) => token = Some(next),
            None => return Ok(Some(listing)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_taken_as_it_is_typed_but_a_buckets_name_must_be_plain() {
        assert_eq!(split("s3", "my.bucket").unwrap(), ("my.bucket", ""));
        assert_eq!(split("s3", "b/a%20b//c?d").unwrap(), ("b", "a%20b//c?d"));
        for bad in ["", "/key", "../key", "user@b/key", "b:9000/key", "a b"] {
            assert_eq!(split("gs", bad).unwrap_err().message, "the gs:// URL has no valid bucket name", "{bad}");
        }
    }
}
