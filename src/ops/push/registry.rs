//! Carries out a push to a tag in an OCI registry.
//!
//! The tag is planned as a folder with `--delete`, so it keeps only the files that the push leaves out on purpose. Each
//! file is a layer, which is sent only if the registry lacks it. Until the tag is moved at the end, readers see no
//! change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use mega_cache::block_count;
use mega_remote::{LayerRole, NewLayer, RegistryWriter, StorePath};
use tokio::sync::mpsc::Sender;

use super::file_to_publish::FileToPublish;
use super::identify::{ComparisonCache, OpenFiles, identify};
use super::options::PushOptions;
use super::plan::{DestinationState, ExistingFile, Indexes, JournalStatus, PushPlan};
use super::reading::{Reading, read_block};
use super::report::Pushed;
use super::source::PushSource;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{MANIFEST, Manifest};
use crate::resolve::{Address, Folder, ManifestLookup};
use crate::transfer::files_at_once;
use crate::{Error, ErrorKind, Phase, Result};

const QUESTIONS_AT_ONCE: usize = 16;

/// Fails if `options` ask for what a registry, such as that of `to`, cannot hold.
pub(super) fn check_options(to: &Address, options: &PushOptions) -> Result<()> {
    if !options.pack && !options.patch_only {
        return Ok(());
    }
    let flag = if options.pack { "--pack" } else { "--patch-only" };
    let message = format!("{flag} does not work in a registry, such as that of `{to}`");
    Err(Error::argument(message, "leave it out, or push to an s3://, gs:// or az:// URL"))
}

/// Pushes `source` to the tag `to`.
pub(super) async fn push(
    context: &Arc<Context>,
    source: &PushSource,
    to: &StorePath,
    base: Option<Address>,
    options: &PushOptions,
) -> Result<Pushed> {
    let base = match base {
        Some(Address::Remote(base)) if base.is_in_registry() => Some(base),
        Some(base) => {
            context.reporter.warn("base", format!("`{base}` is not used: only layers can be reused in a registry"));
            None
        }
        None => None,
    };
    let neighbours: Vec<_> = source.remote().map(|remote| &remote.folder).into_iter().chain(&base).collect();
    let writer = RegistryWriter::new(to, &neighbours)?;
    writer.check_names(source.names().iter().map(String::as_str))?;
    let (mut state, open_files) = read_state(context, &writer, to, options).await?;
    if source.remote().is_none() {
        FileToPublish::hash_in_phase(context, source.files.iter().collect()).await?;
    }
    identify(context, source, &mut state, &open_files, &mut ComparisonCache::new()).await?;
    // Tensors from memory need the config that is there.
    let is_whole_model = source.local().is_some() || source.remote().is_some();
    let options = &PushOptions { delete: options.delete || is_whole_model, ..options.clone() };
    let plan = PushPlan::new(source.summary(), state, options)?;
    for warning in &plan.warnings {
        context.reporter.warn(warning, warning);
    }

    let changed: Vec<_> = source.files.iter().filter(|file| !plan.is_unchanged(file.name())).collect();
    let questions = changed.iter().map(|file| is_there(&writer, file, options.dry_run));
    let are_there = all(questions.collect(), QUESTIONS_AT_ONCE).await?;
    let mut sent = BTreeMap::new();
    let mut missing = Vec::new();
    for (file, is_there) in changed.into_iter().zip(are_there) {
        sent.insert(file.name(), if is_there { 0 } else { file.size() });
        missing.extend((!is_there).then_some(file));
    }
    if options.dry_run {
        return Ok(source.report(&plan, &sent, &BTreeMap::new(), true));
    }

    context.reporter.begin_phase(Phase::Sending);
    context.reporter.add_total(missing.iter().map(|file| file.size()).sum());
    all(missing.iter().map(|file| upload(&writer, file)).collect(), files_at_once(context)).await?;
    FileToPublish::hash_in_phase(context, source.files.iter().collect()).await?;
    source.check_unchanged().await?;

    let entries = FileToPublish::manifest_entries(&source.files);
    let mut manifest = plan.manifest(&entries, None, &sent.keys().map(|name| (*name, None)).collect());
    source.note_provenance(&mut manifest, plan.destination.manifest.as_ref());
    publish(&writer, &manifest).await?;
    Ok(source.report(&plan, &sent, &BTreeMap::new(), false))
}

/// What the tag `to` holds. An image that mega did not write is not looked into, and only `--force` replaces it.
async fn read_state(
    context: &Arc<Context>,
    writer: &RegistryWriter,
    to: &StorePath,
    options: &PushOptions,
) -> Result<(DestinationState, OpenFiles)> {
    let mut state =
        DestinationState { label: to.to_string(), manifest: None, files: BTreeMap::new(), indexes: Indexes::new() };
    let mut open_files = OpenFiles::new();
    let manifest = match own_manifest(context, writer, to).await {
        Ok(Some(manifest)) => manifest,
        Ok(None) => return Ok((state, open_files)),
        Err(error) if !matches!(error.kind(), ErrorKind::Conflict | ErrorKind::InvalidFormat | ErrorKind::Corrupt) => {
            return Err(error);
        }
        Err(_) if options.force => return Ok((state, open_files)),
        Err(error) => {
            return Err(Error::new(ErrorKind::Conflict, error.to_string(), "push to another tag, or use --force"));
        }
    };
    let names: Vec<_> = manifest.files.keys().collect();
    let folder = Folder::unlisted(context, Address::Remote(to.clone())).list().await?.bypassing_cache();
    for (name, file) in names.iter().zip(folder.files(&names).await?) {
        let file: Arc<SourceFile> = file?;
        let sha256 = manifest.files[*name].sha256;
        let existing = ExistingFile {
            version: sha256.to_string(),
            sha256: Some(sha256),
            journal_status: JournalStatus::Unmentioned,
            is_protected: false,
            is_patch_only: false,
        };
        state.files.insert(file.name.clone(), existing);
        open_files.insert(file.name.clone(), file);
    }
    state.manifest = Some(manifest);
    Ok((state, open_files))
}

/// The manifest at the tag `to`. `None` if there is no such tag, and a conflict unless the manifest lists just the
/// image's layers.
async fn own_manifest(context: &Arc<Context>, writer: &RegistryWriter, to: &StorePath) -> Result<Option<Manifest>> {
    let layers = writer.layers().await?;
    if layers.is_empty() {
        return Ok(None);
    }
    let foreign = || {
        let message = format!("the push would replace the image at `{to}`, which mega did not write");
        Error::new(ErrorKind::Conflict, message, "")
    };
    let files: Option<BTreeMap<_, _>> = layers.into_iter().map(|(path, sha256)| Some((path?, sha256))).collect();
    let mut files = files.ok_or_else(foreign)?;
    files.remove(MANIFEST).ok_or_else(foreign)?;
    let folder = Folder::unlisted(context, Address::Remote(to.clone())).list().await?;
    let manifest = ManifestLookup::default().find(&folder).await?.parsed.ok_or_else(foreign)?;
    let listed: BTreeMap<_, _> =
        manifest.files.iter().map(|(name, sums)| (name.clone(), sums.sha256.to_string())).collect();
    if listed == files { Ok(Some(Manifest::clone(&manifest))) } else { Err(foreign()) }
}

/// Whether the repository has the bytes of `file`, or has now taken them from another one of its registry.
async fn is_there(writer: &RegistryWriter, file: &FileToPublish, is_dry_run: bool) -> Result<bool> {
    let Some(sha256) = file.known_sha256().map(|hash| hash.to_string()) else { return Ok(false) };
    // A manifest may be older than the file, and then only reading the file can show what it holds.
    if file.may_differ_from_hashes() && file.handle.is_remote() {
        return Ok(false);
    }
    Ok(writer.has(file.name(), &sha256).await? || (!is_dry_run && writer.mount(file.name(), &sha256).await?))
}

/// Sends `file`, which is hashed afterwards.
async fn upload(writer: &RegistryWriter, file: &FileToPublish) -> Result<()> {
    let upload = Upload { file, reported: AtomicU64::new(0), attempts: AtomicU64::new(0) };
    writer.upload(file.name(), file.size(), |sender| upload.produce(sender)).await
}

/// The attempts to send one file.
struct Upload<'a> {
    file: &'a FileToPublish,
    /// How many of its bytes have been reported as done, so that a second attempt does not count them again.
    reported: AtomicU64,
    attempts: AtomicU64,
}

impl Upload<'_> {
    /// Sends the file's bytes. Returns their hash, or `None` if they were damaged on the way or are no longer wanted.
    async fn produce(&self, sender: Sender<Bytes>) -> Result<Option<String>> {
        let file = self.file;
        let mut offset = 0;
        // Reading ahead is faster, but finds a damaged block only after it has been sent. A retry checks each first.
        if self.attempts.fetch_add(1, Relaxed) > 0 && file.is_hashed() && !file.handle.needs_one_stream() {
            for block in 0..block_count(file.size()) {
                if !self.send(&sender, &mut offset, read_block(file, block).await?).await {
                    return Ok(None);
                }
            }
            return Ok(Some(file.sha256().to_string()));
        }
        let mut reading = Reading::begin(file).await?;
        while let Some(block) = reading.next().await? {
            if !self.send(&sender, &mut offset, block.bytes).await {
                return Ok(None);
            }
        }
        Ok(reading.finish().await?.is_empty().then(|| file.sha256().to_string()))
    }

    /// Sends the `bytes` at `offset`, and moves that on. Returns false if the request has ended.
    async fn send(&self, sender: &Sender<Bytes>, offset: &mut u64, bytes: Vec<u8>) -> bool {
        *offset += bytes.len() as u64;
        let is_sent = sender.send(bytes.into()).await.is_ok();
        let earlier = self.reported.fetch_max(*offset, Relaxed);
        self.file.handle.context.reporter.add_done(offset.saturating_sub(earlier));
        is_sent
    }
}

/// Uploads `manifest`, and moves the tag to it and the files that it lists.
async fn publish(writer: &RegistryWriter, manifest: &Manifest) -> Result<()> {
    let layer = |name: &str, sha256, size| NewLayer { name: name.into(), sha256, size, role: role_of(name) };
    let mut layers: Vec<_> =
        manifest.files.iter().map(|(name, sums)| layer(name, sums.sha256.to_string(), sums.size)).collect();
    let bytes = manifest.to_checked_bytes()?;
    let size = bytes.len() as u64;
    layers.push(layer(MANIFEST, writer.put(MANIFEST, bytes).await?, size));
    writer.publish(&layers).await?;
    Ok(())
}

fn role_of(name: &str) -> LayerRole {
    if layout::holds_weights(name) {
        LayerRole::Weights
    } else if layout::is_document(name) {
        LayerRole::Document
    } else if name.ends_with(".py") {
        LayerRole::Code
    } else {
        LayerRole::Config
    }
}
