//! Refuses a folder whose converted weights would hide newer ones.
//!
//! After `mega convert m m`, a load of `m` prefers the result to its source. If the model is then saved there again,
//! the result is the older of the two. Its [`ConversionRecord`] shows that: a source has other bytes now, or new
//! weights have taken the source's place. A source that is gone, or that was only copied, is no reason to refuse.
//!
//! A result without a record is judged by `.mega-files.json` and the files' times, which only a local folder has.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::{BLOCK_SIZE, Key};

use super::candidates::Candidates;
use super::found::Found;
use crate::file::SourceFile;
use crate::format::layout::{self, ChosenWeights};
use crate::format::manifest::MANIFEST;
use crate::resolve::conversion_record::{self, ConversionRecord, ConvertedFrom};
use crate::resolve::folder::Folder;
use crate::resolve::source::{Address, Need};
use crate::resolve::written_files::WrittenFiles;
use crate::transfer::read_header;
use crate::{Error, ErrorKind, Result};

/// Fails if the weights that were `found` are a conversion, and the folder holds something newer in place of its
/// source.
pub(super) async fn check_not_outdated(
    candidates: &Candidates<'_>,
    found: &Found,
    variant: Option<&str>,
) -> Result<()> {
    // The file in which a conversion would have left its record.
    let result = match (&found.files.indexes[..], &found.files.shards[..]) {
        ([index], _) => index,
        ([], [single]) => single,
        _ => return Ok(()),
    };
    let folder = candidates.folder;
    let chosen = Chosen { candidates, folder, found, variant };
    let hidden = chosen.hidden();
    let newer = match chosen.record(result, &hidden).await {
        Some(record) => match added_since(&record, &hidden) {
            Some(name) => Some(name),
            None => chosen.changed_source(result, &record).await?,
        },
        None => chosen.written_later(result, &hidden),
    };
    let Some(newer) = newer else { return Ok(()) };
    let result = candidates.short_name(result);
    let message =
        format!("`{folder}` holds two sets of weights: `{result}` was converted before `{newer}` was last saved");
    let hint = "name the file or the index that you want in place of the folder; \
                or remove one set, or convert the newer one again by its name";
    Err(Error::argument(message, hint))
}

/// One of `hidden` that was not there at the conversion, in the source's format or one that is preferred to it.
fn added_since(record: &ConversionRecord, hidden: &[String]) -> Option<String> {
    let known: HashSet<_> = record.sources.iter().map(|source| &source.name).chain(&record.others).collect();
    let source_rank = record.sources.iter().filter_map(|source| layout::format_preference(&source.name)).max();
    hidden.iter().find(|name| !known.contains(name) && layout::format_preference(name) <= source_rank).cloned()
}

/// A folder, and the weights that were chosen in it.
struct Chosen<'a> {
    candidates: &'a Candidates<'a>,
    folder: &'a Folder,
    found: &'a Found,
    variant: Option<&'a str>,
}

impl Chosen<'_> {
    /// The weights that a load would consider if the chosen ones were not there.
    fn hidden(&self) -> Vec<String> {
        let files = self.found.files.needed(Need::Weights);
        let chosen: HashSet<_> = files.iter().map(|file| self.candidates.short_name(file)).collect();
        let mut rest = self.candidates.names();
        rest.retain(|name| layout::is_weights_or_index(name) && !chosen.contains(name));
        let mut hidden = match layout::choose("", &rest, self.variant) {
            // The index may be a leftover, beside a single file that has replaced its shards.
            Ok(ChosenWeights::Index(index)) => {
                let mut names = layout::likely_shards(&index, &rest);
                names.extend(layout::single_beside(&index, &rest).map(String::from));
                names.insert(0, index);
                names
            }
            Ok(choice) => choice.into_names(),
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            Err(_) => rest.iter().map(|name| name.to_string()).collect(),
        };
        // An incomplete numbered set comes with the names that it lacks.
        let present: HashSet<_> = rest.into_iter().collect();
        hidden.retain(|name| present.contains(name.as_str()));
        hidden
    }

    /// The conversion's record, from the index or else from the header of `result`.
    async fn record(&self, result: &Arc<SourceFile>, hidden: &[String]) -> Option<ConversionRecord> {
        if let Some(index) = self.found.indexes.first() {
            return ConversionRecord::read(&index.metadata);
        }
        if hidden.is_empty() && self.folder.is_listed_by_store() {
            return None;
        }
        // The file keeps its header, or its error, for the load that follows.
        result.footprint.store(result.size, Relaxed);
        ConversionRecord::read(&read_header(result.clone()).await.ok()?.metadata)
    }

    /// The name of a source that is still there, with other bytes.
    async fn changed_source(&self, result: &SourceFile, record: &ConversionRecord) -> Result<Option<String>> {
        let (folder, cache) = (self.folder, &result.context.cache);
        // A source that no listing shows takes a request to find. So once such sources have passed, a link in the cache
        // says so, and they are not requested again until one of the files that a load opens anyway has changed.
        let seen = self.candidates.probed.iter().map(|file| file.key.to_string());
        let manifest = folder.manifest.checksum();
        let passed = Key::of(["sources passed".into(), result.key.to_string()].into_iter().chain(seen).chain(manifest));
        let is_remote = folder.root.is_remote();
        let takes_request =
            |source: &ConvertedFrom| is_remote && (!folder.is_listed_by_store() || source.name.contains('/'));
        let should_ask = record.sources.iter().any(takes_request) && cache.link(&passed).is_none();

        let mut sources: Vec<_> = record.sources.iter().collect();
        sources.retain(|source| should_ask || !takes_request(source));
        sources.retain(|source| source.name.contains('/') || folder.may_have(&source.name));
        let found = folder.files(&sources.iter().map(|source| &source.name).collect::<Vec<_>>()).await?;
        for (source, file) in sources.into_iter().zip(found) {
            if let Ok(file) = file
                && !self.is_unchanged(&file, source, result).await?
            {
                return Ok(Some(source.name.clone()));
            }
        }
        if should_ask {
            // Without the link, the next run asks again.
            let _ = cache.set_link(&passed, result.entry_key());
        }
        Ok(None)
    }

    /// Whether `file` has the bytes of `source`. It is read only if nothing else tells, and then once for each version.
    async fn is_unchanged(&self, file: &Arc<SourceFile>, source: &ConvertedFrom, result: &SourceFile) -> Result<bool> {
        if file.size != source.size {
            return Ok(false);
        }
        if let Some(is_same) = self.compare_unread(file, source) {
            return Ok(is_same);
        }
        let (context, hashes) = (&file.context, &source.hashes);
        let passed = Key::of(["source passed".into(), file.key.to_string(), hashes.sha256.to_string()]);
        if context.cache.link(&passed).is_some() {
            return Ok(true);
        }
        if file.size > BLOCK_SIZE && Some(file.clone().read_block(0).await?.sha256) != hashes.start_sha256 {
            return Ok(false);
        }
        if conversion_record::sha256(file).await? != hashes.sha256 {
            return Ok(false);
        }
        // The link lasts as long as the result's entry. Without it, the next run reads the file again.
        let _ = context.cache.set_link(&passed, result.entry_key());
        if file.is_remote() {
            let (folder, result) = (self.folder, self.candidates.short_name(result));
            let message = format!(
                "the source of `{result}` was fetched, to see that it has not changed since its conversion; \
                 to spare each machine that, name the file, or remove the source from `{folder}`"
            );
            context.reporter.warn(&format!("source in {folder}"), message);
        }
        Ok(true)
    }

    /// Whether `file`, which has the size of `source`, has its bytes too, if its time or its store can tell.
    fn compare_unread(&self, file: &SourceFile, source: &ConvertedFrom) -> Option<bool> {
        let Some(info) = file.info() else {
            let modified = conversion_record::modified(&self.local_root()?.join(&file.name))?;
            return (Some(modified) == source.modified).then_some(true);
        };
        if let Some(published) = info.version.sha256() {
            return Some(published.eq_ignore_ascii_case(&source.hashes.sha256.to_string()));
        }
        let etag = info.version.tag()?;
        // A manifest may be older than the object, so it counts only if it was written for this one.
        if let Some(sums) = file.manifest_checksums().filter(|sums| sums.etag.as_deref() == Some(etag)) {
            return Some(sums.sha256 == source.hashes.sha256);
        }
        // Another ETag proves nothing: it depends on the store, and on the size of the parts.
        (etag.trim_matches('"') == source.hashes.etag).then_some(true)
    }

    /// One of `hidden` that was written after the conversion `result`, and not by a conversion, going by file times.
    fn written_later(&self, result: &SourceFile, hidden: &[String]) -> Option<String> {
        let root = self.local_root().filter(|_| !hidden.is_empty())?;
        let written = WrittenFiles::read(root);
        let converted = written.converted_at(root, &result.name)?;
        // A conversion from another folder has brought its config along, and has no source here.
        if written.files.keys().any(|name| !layout::is_weights_or_index(name) && name != MANIFEST) {
            return None;
        }
        let is_later = |name: &&String| {
            let name = format!("{}{name}", self.folder.prefix);
            let modified = root.join(&name).metadata().and_then(|meta| meta.modified());
            modified.is_ok_and(|time| time > converted) && written.converted_at(root, &name).is_none()
        };
        hidden.iter().find(is_later).cloned()
    }

    fn local_root(&self) -> Option<&Path> {
        if let Address::Local(root) = &self.folder.root { Some(root) } else { None }
    }
}
