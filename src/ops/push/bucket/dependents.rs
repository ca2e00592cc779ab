//! Protects a version that was pushed with `--patch-only` from pushes to the other folders that it is built from.
//!
//! Such a version leaves a *marker* in each of those folders. A push there follows the markers, and reads in each
//! dependent's own manifest what it needs now. So a marker never has to be updated, and one that is out of date does no
//! harm.
//!
//! Two pushes at once cannot miss each other. The dependent's writes its marker, and then looks for a journal. The
//! other writes its journal, and then looks for markers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mega_cache::Key;
use mega_remote::{Condition, StorePath, Uploader};
use serde::{Deserialize, Serialize};

use super::conditional::ConditionalWriter;
use super::hidden::{Objects, find_objects};
use super::listing::{REQUESTS_AT_ONCE, StoredManifest};
use crate::base::error::some_of;
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::layout;
use crate::format::manifest::{ENCODINGS_FOLDER, Encodings, JOURNAL, Journal};
use crate::ops::push::destination::another_push_is_writing;
use crate::ops::push::encode::list;
use crate::{Error, ErrorKind, Result};

const MARKER_PREFIX: &str = "used-by-";
const FORMAT: &str = "mega-dependent";
const LARGEST_MARKER: usize = 64 << 10;
const LARGEST_JOURNAL: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Marker {
    format: String,
    version: u32,
    /// The path from the folder that has the marker to the dependent's.
    folder: String,
}

/// Whether the object `path` of a folder is a marker.
pub(crate) fn is_marker(path: &str) -> bool {
    path.strip_prefix(ENCODINGS_FOLDER).is_some_and(|name| name.starts_with(MARKER_PREFIX))
}

/// What the versions in other folders need of one folder.
#[derive(Default)]
pub(super) struct Dependents {
    /// The paths of the objects that they need, each with the folder of one that does.
    pub needs: BTreeMap<String, String>,
    /// One whose needs cannot be told, because it is being pushed or cannot be read.
    pub uncertain: Option<String>,
    /// The markers of those that need nothing any more.
    pub outdated_markers: Vec<String>,
}

impl Dependents {
    /// Follows the markers among the `hidden` objects of `folder`.
    pub async fn find(context: &Context, folder: &StorePath, hidden: Option<&Objects>) -> Result<Self> {
        let markers: Vec<_> = hidden.into_iter().flat_map(Objects::keys).filter(|path| is_marker(path)).collect();
        let follows = markers.iter().map(|marker| follow(context, folder, marker)).collect();
        let mut dependents = Self::default();
        for (marker, (label, needs)) in markers.iter().zip(all(follows, REQUESTS_AT_ONCE).await?) {
            match needs {
                None => dependents.uncertain = Some(label),
                Some(paths) if paths.is_empty() => dependents.outdated_markers.push(marker.to_string()),
                Some(paths) => dependents.needs.extend(paths.into_iter().map(|path| (path, label.clone()))),
            }
        }
        Ok(dependents)
    }

    /// Says which version would break if the files `doomed` of `folder` were replaced or deleted, if any would.
    pub fn hazard(&self, folder: &StorePath, doomed: &BTreeSet<&str>) -> Option<String> {
        let dependent_of =
            |name: &str| self.needs.get(name).or(self.uncertain.as_ref().filter(|_| layout::is_weight_file(name)));
        let names: Vec<_> = doomed.iter().filter(|name| dependent_of(name).is_some()).collect();
        let dependents: BTreeSet<_> = names.iter().filter_map(|name| dependent_of(name)).collect();
        (!names.is_empty()).then(|| {
            let (names, dependents) = (some_of(names), some_of(dependents));
            format!("replacing {names} in `{folder}` breaks {dependents}, which --patch-only has built on it")
        })
    }
}

/// The dependent that `marker` names, and the paths that it needs in `folder`, or `None` if they cannot be told.
async fn follow(context: &Context, folder: &StorePath, marker: &str) -> Result<(String, Option<BTreeSet<String>>)> {
    let unreadable = (folder.join(marker).to_string(), None);
    let Some(document) = folder.read_current(marker, LARGEST_MARKER).await? else {
        return Ok((String::new(), Some(BTreeSet::new())));
    };
    let parsed =
        serde_json::from_slice::<Marker>(&document.bytes).ok().filter(|it| it.format == FORMAT && it.version == 1);
    let Some(dependent) = parsed.and_then(|it| Uploader::new(&folder.resolve(&it.folder)?)) else {
        return Ok(unreadable);
    };
    let place = dependent.place();
    let needs = async {
        // The journal is read first. A push that ends between the two reads has then written its manifest.
        if is_being_pushed(place).await? {
            return Ok(None);
        }
        let Some(stored) = StoredManifest::read(&ConditionalWriter::new(context, &dependent)).await? else {
            return Ok(Some(BTreeSet::new()));
        };
        let paths = stored.parsed?.needed_paths().into_iter();
        let here = paths.filter_map(|path| place.resolve(&path)?.relative_to(folder));
        Ok::<_, Error>(Some(here.filter(|path| !path.starts_with("../")).collect()))
    };
    match needs.await {
        Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled) => Err(error),
        needs => Ok((place.to_string(), needs.ok().flatten())),
    }
}

/// Whether a push holds the lease of `folder`.
async fn is_being_pushed(folder: &StorePath) -> Result<bool> {
    let Some(document) = folder.read_current(JOURNAL, LARGEST_JOURNAL).await? else { return Ok(false) };
    Ok(Journal::parse(&document.bytes).is_none_or(|journal| document.age < Duration::from_millis(journal.lease_ms)))
}

/// Records in other folders that `folder` is about to need the objects in `needed`. Fails unless they are there, and
/// safe from then on. The caller must hold the lease of `folder`.
pub(super) async fn register(folder: &StorePath, needed: &Encodings) -> Result<()> {
    let mut others = BTreeSet::new();
    for content in needed.contents.values() {
        others.extend(content.whole.iter().map(|whole| whole.folder.as_str()));
        others.extend(content.encodings().map(|encoding| encoding.folder()));
    }
    others.remove("");
    if others.is_empty() {
        return Ok(());
    }
    let markers = all(others.iter().map(|other| mark(folder, other)).collect(), REQUESTS_AT_ONCE).await?;

    let paths = needed.paths().cloned().chain(markers.iter().cloned()).collect();
    let found = find_objects(folder, &paths).await?;
    let mut remaining = needed.clone();
    list::forget(&mut remaining, |path, size, etag| !is_as_listed(found.get(path), size, etag));
    if remaining != *needed || !markers.iter().all(|marker| found.contains_key(marker)) {
        let message = format!("a version that `{folder}` was to be built on has changed during the push");
        return Err(Error::new(ErrorKind::Conflict, message, "nothing was replaced; run again"));
    }
    Ok(())
}

/// Whether the object that was `found` has this `size`, and this `etag` if one is given.
pub(super) fn is_as_listed(found: Option<&mega_remote::ObjectInfo>, size: u64, etag: Option<&str>) -> bool {
    found.is_some_and(|info| info.size == size && etag.is_none_or(|etag| info.version.tag() == Some(etag)))
}

/// Writes the marker of `folder` to the folder at the path `other`, and returns the marker's path.
async fn mark(folder: &StorePath, other: &str) -> Result<String> {
    let place = folder.resolve(other);
    let way_back = place.as_ref().and_then(|place| folder.join("").relative_to(place));
    let (Some(to), Some(way_back)) = (place.as_ref().and_then(Uploader::new), way_back) else {
        let message = format!("`{folder}` cannot be built on `{other}`");
        return Err(Error::argument(message, "give both folders plain names in one bucket"));
    };
    let name = format!("{ENCODINGS_FOLDER}{MARKER_PREFIX}{}.json", Key::of([&way_back]));
    let marker = serde_json::to_vec(&Marker { format: FORMAT.into(), version: 1, folder: way_back });
    let written = to.put(&name, marker.expect("a marker is plain data"), Condition::None).await;
    written.map_err(|error| Error::from(error).with_suffix("; --patch-only records itself at its base"))?;
    if is_being_pushed(to.place()).await? {
        return Err(another_push_is_writing(to.place()));
    }
    Ok(format!("{other}{name}"))
}
