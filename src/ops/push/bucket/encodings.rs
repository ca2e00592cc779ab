//! Decides which patches and packs a push to a bucket needs, writes them, and clears away those that are obsolete.
//!
//! All of them are in place before any file is replaced. A file without an object of its own must end up with a
//! [chain](Encodings::chain) that no later step of this push can break.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mega_cache::Key;
use mega_remote::{ObjectInfo, StorePath, Uploader};

use super::dependents::{self, Dependents, is_as_listed};
use super::hidden::{HiddenWriter, Objects, find_objects, list_hidden};
use super::listing::BucketListing;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{Encoding, Encodings, HiddenKind, Manifest, WholeObject};
use crate::ops::push::encode::{Base, Coverage, EncodedBytes, EncodedSizes, Proposal, Weights, list};
use crate::ops::push::file_to_publish::{FileToPublish, etag_of};
use crate::ops::push::options::PushOptions;
use crate::ops::push::plan::PushPlan;
use crate::ops::push::source::PushSource;
use crate::transfer::is_in_cache;
use crate::{Error, ErrorKind, Phase, Result};

/// What a destination has in its hidden folder, and what others need of it.
pub(super) struct HiddenState {
    /// `None` if the folder may not be listed.
    objects: Option<Objects>,
    pub dependents: Dependents,
}

impl HiddenState {
    pub async fn read(context: &Context, folder: &StorePath) -> Result<Self> {
        let objects = list_hidden(folder).await?;
        let dependents = Dependents::find(context, folder, objects.as_ref()).await?;
        Ok(Self { objects, dependents })
    }

    pub fn has_encodings(&self) -> bool {
        self.objects.iter().flat_map(Objects::keys).any(|path| HiddenKind::of(path).is_some())
    }

    /// The hidden objects that nobody needs once the `new` manifest has replaced the `old` one.
    pub fn obsolete(&self, old: Option<&Manifest>, new: &Manifest) -> Vec<String> {
        if self.dependents.uncertain.is_some() {
            return Vec::new();
        }
        let mut kept: BTreeSet<_> = new.encodings().iter().flat_map(|list| list.paths()).cloned().collect();
        kept.extend(self.dependents.needs.keys().cloned());
        // A trainer pushes again soon. Until then, a node that is still reading the old version can finish.
        if new.patch_only_files().next().is_some() && old != Some(new) {
            kept.extend(old.into_iter().flat_map(Manifest::needed_paths));
        }
        let paths = self.objects.iter().flat_map(Objects::keys);
        let unused = paths.filter(|path| HiddenKind::of(path).is_some() && !kept.contains(*path));
        unused.chain(&self.dependents.outdated_markers).cloned().collect()
    }
}

/// The encodings of a push.
#[derive(Default)]
pub(super) struct Encoded {
    /// All that the push knows of. See [`list`].
    pub pool: Encodings,
    /// What has been sent for each file, by its name.
    pub sizes: BTreeMap<String, EncodedSizes>,
    /// The contents whose new patches are too slow for a chain to go through.
    scattered: BTreeSet<Key>,
}

/// What the encodings of one push are made from.
pub(super) struct EncodingPush<'a> {
    pub context: &'a Arc<Context>,
    pub source: &'a PushSource,
    pub options: &'a PushOptions,
    pub plan: &'a PushPlan,
    /// The destination, and what it holds.
    pub to: &'a Uploader,
    pub listing: &'a BucketListing,
    pub hidden: &'a HiddenState,
    /// The version to make patches against: `--base`, or else the one that the push replaces.
    pub base: (&'a Uploader, &'a BucketListing),
    /// The source's folder, if the store can copy from there.
    pub originals: Option<&'a Uploader>,
    /// `None` in a dry run, which only estimates the sizes.
    pub writer: Option<HiddenWriter<'a>>,
}

impl EncodingPush<'_> {
    /// Writes the encodings. The source's weights must have been hashed, unless this is a dry run.
    pub async fn run(&self) -> Result<Encoded> {
        let mut encoded = Encoded { pool: self.gather().await?, ..Encoded::default() };
        self.copy_from_source(&mut encoded.pool).await?;
        match self.write_patches(&mut encoded).await {
            // What has no patch is then written in full, so a damaged base does not stop a trainer either.
            Err(error) if !self.options.patch_only || error.kind() == ErrorKind::Corrupt => {
                self.context.reporter.warn("patch", format!("going on without patches: {error}"));
            }
            result => result?,
        }

        let chained = self.pushed_patch_only().filter(|file| self.pack_to_write(&encoded, file).is_none());
        let kept = self.kept_patch_only();
        let contents: Vec<_> = chained.map(content_of).chain(kept.values().cloned()).collect();
        self.save_starts(&mut encoded.pool, contents).await?;
        for file in self.files() {
            if let Some(coverage) = self.pack_to_write(&encoded, file) {
                self.write_pack(&mut encoded, file, coverage).await?;
            }
        }

        if self.writer.is_some() && self.options.patch_only {
            let contents = self.pushed_patch_only().map(content_of).chain(kept.values().cloned());
            dependents::register(self.to.place(), &encoded.pool.needed_for(contents)).await?;
        }
        self.keep_old_chains(&mut encoded.pool, &kept)?;
        Ok(encoded)
    }

    /// The source's weight files. A dry run leaves out those that it has not hashed.
    fn files(&self) -> impl Iterator<Item = &FileToPublish> {
        self.source.weights().filter(|file| file.is_hashed())
    }

    /// Those of them that will have no object of their own.
    fn pushed_patch_only(&self) -> impl Iterator<Item = &FileToPublish> {
        self.files().filter(|file| self.plan.is_patch_only(file.name()))
    }

    /// The contents of the destination's files that have no object, and that the push leaves alone, by their names.
    fn kept_patch_only(&self) -> BTreeMap<&str, Key> {
        let files = self.listing.manifest.iter().flat_map(Manifest::patch_only_files);
        let kept = files.filter(|(name, _)| !self.source.has(name) && self.plan.is_patch_only(name));
        kept.map(|(name, sums)| (name.as_str(), sums.content_key())).collect()
    }

    /// Whether `file` needs a new pack, given what there is, and if so which blocks that must have.
    fn pack_to_write(&self, encoded: &Encoded, file: &FileToPublish) -> Option<Coverage> {
        let key = content_of(file);
        let content = encoded.pool.contents.get(&key);
        let own_pack = content.and_then(|it| it.pack.as_ref()).filter(|pack| pack.folder().is_empty());
        if self.plan.is_patch_only(file.name()) {
            let is_wanted =
                self.options.pack || encoded.scattered.contains(&key) || list::needs_full_version(&encoded.pool, &key);
            return (is_wanted && own_pack.is_none_or(|pack| pack.partial)).then_some(Coverage::EveryBlock);
        }
        // Some chain may start from the pack in another folder that this one replaces.
        let is_relied_on = content.is_some_and(|it| it.full_pack().is_some());
        let coverage = if is_relied_on { Coverage::EveryBlock } else { Coverage::WherePays };
        (self.options.pack && own_pack.is_none()).then_some(coverage)
    }

    /// Puts back into `pool` the old chains of the `kept` files that have none there. Their objects look lost or
    /// replaced, but may only have been restored from a backup, and nothing else has those bytes. Fails if the push
    /// would destroy one.
    fn keep_old_chains(&self, pool: &mut Encodings, kept: &BTreeMap<&str, Key>) -> Result<()> {
        let Some(old) = self.listing.manifest.as_ref().and_then(Manifest::encodings) else { return Ok(()) };
        let doomed = self.plan.doomed();
        for (name, content) in kept {
            if pool.chain(content).is_some() {
                continue;
            }
            let chain = old.needed_for([content.clone()]);
            if let Some(path) = chain.paths().find(|path| doomed.contains(path.as_str())) {
                let message =
                    format!("`{name}` in `{}` is built from `{path}`, which the push replaces", self.to.place());
                return Err(Error::new(ErrorKind::Conflict, message, "push both files"));
            }
            list::merge(pool, &chain, |path| Some(path.into()));
        }
        Ok(())
    }

    /// The encodings that the destination and the base list, and that are still as they were written.
    async fn gather(&self) -> Result<Encodings> {
        let mut pool = self.offered_by(self.to, self.listing).await?;
        let (folder, listing) = self.base;
        if !std::ptr::eq(listing, self.listing) {
            let mut offered = self.offered_by(folder, listing).await?;
            // Only --patch-only leaves a marker at the base, so no other push may start a chain there.
            if !self.options.patch_only {
                offered.contents.values_mut().for_each(|content| (content.whole, content.pack) = (None, None));
            }
            list::merge(&mut pool, &offered, |path| Some(path.into()));
        }
        Ok(pool)
    }

    /// What a chain could use of the version in `folder`, with paths that count from the destination.
    async fn offered_by(&self, folder: &Uploader, listing: &BucketListing) -> Result<Encodings> {
        let mut offered = Encodings::default();
        let Some(manifest) = &listing.manifest else { return Ok(offered) };
        let mut theirs = manifest.encodings().map(|list| Encodings::clone(list)).unwrap_or_default();
        if self.options.patch_only {
            for (name, (info, sums)) in listing.known.iter().filter(|(_, (_, sums))| !sums.header.is_empty()) {
                let whole = etag_of(info).map(|etag| WholeObject { path: name.clone(), folder: String::new(), etag });
                list::entry(&mut theirs, &sums.content_key(), sums.size).whole = whole;
            }
        }
        list::merge(&mut offered, &theirs, |path| folder.place().resolve(path)?.relative_to(self.to.place()));

        // The destination's hidden folder has been listed. Elsewhere, only what a new chain would rely on is looked
        // for.
        let listed = |path: &str| self.hidden.objects.as_ref().filter(|_| HiddenKind::of(path).is_some());
        let contents = manifest.files.values().map(|sums| sums.content_key()).filter(|_| self.options.patch_only);
        let others = offered.needed_for(contents).paths().filter(|path| listed(path).is_none()).cloned().collect();
        let found = find_objects(self.to.place(), &others).await?;
        list::forget(&mut offered, |path, size, etag| {
            let objects = listed(path).or(others.contains(path).then_some(&found));
            objects.is_some_and(|objects| !is_as_listed(objects.get(path), size, etag))
        });
        Ok(offered)
    }

    /// Has the store copy the packs and patches that the source has for its weights, so that a promotion keeps them.
    async fn copy_from_source(&self, pool: &mut Encodings) -> Result<()> {
        let offered = self.source.manifest().and_then(Manifest::encodings);
        let (Some(from), Some(offered), Some(writer)) = (self.originals, offered, &self.writer) else { return Ok(()) };
        let entries = self.files().map(|file| (file.name().into(), Arc::new(file.checksums().clone()))).collect();
        let offered = list::for_manifest(offered, &entries, BTreeSet::new());
        let mut wanted = Vec::new();
        for (key, theirs) in &offered.contents {
            let ours = list::entry(pool, key, theirs.size);
            if ours.full_pack().is_none() && ours.pack.as_ref().is_none_or(|pack| !pack.folder().is_empty()) {
                wanted.extend(theirs.pack.iter().map(|pack| (key, HiddenKind::Pack, pack)));
            }
            if ours.patch.is_none() && !self.options.no_patch {
                wanted.extend(theirs.patch.iter().map(|patch| (key, HiddenKind::Patch, patch)));
            }
        }
        let found = find_objects(from.place(), &wanted.iter().map(|(.., it)| it.path.clone()).collect()).await?;
        for (key, kind, encoding) in wanted {
            // The copy is not read, so only the ETag shows that it has the right bytes.
            let is_intact = |info: &&ObjectInfo| encoding.etag.is_some() && etag_of(info) == encoding.etag;
            let info = found.get(&encoding.path).filter(is_intact);
            let folder = from.place().resolve(layout::parent(&encoding.path)).and_then(|it| Uploader::new(&it));
            let Some((info, folder)) = info.zip(folder) else { continue };
            let path = kind.new_path();
            // If the store will not copy, the push goes on as if the source had none.
            let Ok(etag @ Some(_)) = writer.copy(&folder, info, &path).await else { break };
            list::entry(pool, key, offered.contents[key].size).set(Encoding { path, etag, ..encoding.clone() });
        }
        Ok(())
    }

    /// The weight files of the base that can be read.
    fn base_files(&self) -> Result<Vec<Arc<SourceFile>>> {
        let (folder, listing) = self.base;
        let Some(manifest) = &listing.manifest else { return Ok(Vec::new()) };
        let mut files = Vec::new();
        for name in manifest.files.iter().filter(|(_, sums)| !sums.header.is_empty()).map(|(name, _)| name) {
            if manifest.is_patch_only(name) {
                files.push(SourceFile::listed(self.context, folder.place(), manifest, name)?);
            } else if let Some((info, _)) = listing.known.get(name) {
                files.push(SourceFile::remote(self.context, folder.place(), info.clone(), Some(manifest))?);
            }
        }
        Ok(files)
    }

    /// Writes a patch for each file that needs one, and for which it pays.
    async fn write_patches(&self, encoded: &mut Encoded) -> Result<()> {
        let may_download = self.options.patch_only || self.options.base.is_some();
        let key_of = |file: &Arc<SourceFile>| file.manifest_checksums().map(|sums| sums.content_key());
        let mut base_files = self.base_files()?;
        // A patch against what no reader can get would be of use only to those that have it already.
        if self.options.patch_only {
            base_files.retain(|file| key_of(file).is_some_and(|key| encoded.pool.chain(&key).is_some()));
        }
        let base_contents: BTreeSet<_> = base_files.iter().filter_map(key_of).collect();
        let needs_patch = |pool: &Encodings, file: &FileToPublish| {
            let content = content_of(file);
            let patch = pool.contents.get(&content).and_then(|it| it.patch.as_ref()).filter(|patch| !patch.partial);
            let has_one = patch.is_some_and(|patch| patch.bases.iter().all(|base| base_contents.contains(base)));
            // To replace a patch that a chain goes through could make a circle.
            let is_settled = pool.chain(&content).is_some_and(|chain| self.options.patch_only || chain.length > 0);
            let can_be_read = may_download || file.handle.is_local() || is_in_cache(&file.handle);
            !has_one && !is_settled && !base_contents.contains(&content) && can_be_read
        };
        if self.options.no_patch || base_files.is_empty() || !self.files().any(|file| needs_patch(&encoded.pool, file))
        {
            return Ok(());
        }

        let base = Base::open(self.base.0.place().to_string(), base_files, may_download).await?;
        for file in self.files() {
            if !needs_patch(&encoded.pool, file) {
                continue;
            }
            let coverage =
                if self.plan.is_patch_only(file.name()) { Coverage::EveryBlock } else { Coverage::WherePays };
            let weights = Weights::open(file).await?;
            let Some(proposal) = weights.propose_patch(&base, coverage).await? else { continue };
            self.write(encoded, file, &proposal).await?;
            if proposal.is_scattered() {
                encoded.scattered.insert(content_of(file));
            }
        }
        Ok(())
    }

    async fn write_pack(&self, encoded: &mut Encoded, file: &FileToPublish, coverage: Coverage) -> Result<()> {
        let weights = Weights::open(file).await?;
        let Some(proposal) = weights.propose_pack(coverage).await? else { return Ok(()) };
        self.write(encoded, file, &proposal).await
    }

    /// Encodes `file` as `proposal` says, writes the result, and enters it in `encoded`.
    async fn write(&self, encoded: &mut Encoded, file: &FileToPublish, proposal: &Proposal<'_>) -> Result<()> {
        let encoding = if let Some(writer) = &self.writer {
            self.context.reporter.begin_phase(Phase::Encoding);
            let path = proposal.new_path();
            let mut bytes = EncodedBytes::new(proposal);
            let etag = writer.write(&path, &mut bytes, file.size()).await?;
            bytes.describe(path, etag)
        } else {
            proposal.guess()
        };
        for (key, size) in proposal.bases() {
            list::entry(&mut encoded.pool, &key, size);
        }
        encoded.sizes.entry(file.name().into()).or_default().add(&encoding);
        list::entry(&mut encoded.pool, &content_of(file), file.size()).set(encoding);
        Ok(())
    }

    /// Has the store copy into the hidden folder the files that the chains of `contents` start from, and that the push
    /// is about to replace or delete. Then takes all such files out of `pool`.
    async fn save_starts(&self, pool: &mut Encodings, contents: Vec<Key>) -> Result<()> {
        let doomed = self.plan.doomed();
        for (key, start) in pool.needed_for(contents).contents {
            let Some(whole) = start.whole.as_ref().filter(|whole| doomed.contains(&*whole.path)) else { continue };
            let object = self.listing.objects.iter().find(|info| info.name == whole.path);
            let Some(object) = object
                .filter(|it| start.full_pack().is_none() && is_as_listed(Some(it), start.size, Some(&whole.etag)))
            else {
                continue;
            };
            let path = HiddenKind::Whole.new_path();
            let etag = match &self.writer {
                Some(writer) => writer.copy(self.to, object, &path).await?,
                None => Some(String::new()),
            };
            if let Some(etag) = etag {
                list::entry(pool, &key, start.size).whole = Some(WholeObject { path, folder: String::new(), etag });
            }
        }
        list::forget(pool, |path, _, _| doomed.contains(path));
        Ok(())
    }
}

fn content_of(file: &FileToPublish) -> Key {
    file.checksums().content_key()
}
