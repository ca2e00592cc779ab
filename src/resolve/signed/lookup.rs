//! Finds and reads the `model.sig` that applies to a folder.

use std::sync::Arc;

use mega_cache::ModelId;

use crate::base::runtime::blocking;
use crate::base::text::decode_text;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::Manifest;
use crate::format::signature::{MAX_SIGNATURE_SIZE, SIGNATURE};
use crate::resolve::file_set::FileSet;
use crate::resolve::folder::{Folder, is_absent};
use crate::resolve::signature_state::{RawSignature, SignatureState, TrustedSignature, check_signers, saved_signature};
use crate::resolve::source::Address;
use crate::transfer::{read_range, reread_document};
use crate::{Error, ErrorKind, Result};

/// A source may be a part of a signed model, such as `unet/`. So the signature is looked for this many folders up.
const MOST_LEVELS_UP: usize = 3;

/// A `model.sig` that has been found.
pub(in crate::resolve) struct FoundSignature {
    file: Arc<SourceFile>,
    /// The path from its folder to the model's.
    prefix: String,
    /// Empty if the file is too large to be read.
    text: String,
}

/// Finds and verifies the signature of the folder at `address`, for callers that open its files without a manifest.
pub(crate) async fn signature_of(context: &Arc<Context>, address: &Address) -> Result<SignatureState> {
    if !context.options.checks_signatures() {
        return Ok(SignatureState::default());
    }
    check_signers(&context.options)?;
    verify_found(read_signature(&Folder::unlisted(context, address.clone())).await?, None).await
}

/// Reads the `model.sig` of `folder`, or else the nearest one above it.
pub(in crate::resolve) async fn read_signature(folder: &Folder) -> Result<Option<FoundSignature>> {
    let mut folder = folder.clone();
    let mut prefix = String::new();
    for _ in 0..=MOST_LEVELS_UP {
        match folder.optional_file(SIGNATURE).await {
            Ok(file) => return read_file(file, prefix).await.map(Some),
            Err(error) if is_absent(&error) => {}
            Err(error) => return Err(error),
        }
        let Some((parent, name)) = folder.parent() else { break };
        prefix = format!("{name}/{prefix}");
        folder = parent;
    }
    Ok(None)
}

async fn read_file(file: Arc<SourceFile>, prefix: String) -> Result<FoundSignature> {
    let mut text = String::new();
    if file.size <= MAX_SIGNATURE_SIZE {
        let (bytes, _) = read_range(&file, 0..file.size).await?;
        text = decode_text(&bytes).unwrap_or_else(|| String::from_utf8_lossy(&bytes).into());
    }
    Ok(FoundSignature { file, prefix, text })
}

/// Verifies the signature that was `found` for a folder with this `manifest`.
pub(in crate::resolve) async fn verify_found(
    found: Option<FoundSignature>,
    manifest: Option<Arc<Manifest>>,
) -> Result<SignatureState> {
    let Some(FoundSignature { file, prefix, text }) = found else { return Ok(SignatureState::default()) };
    let is_from_above = !prefix.is_empty();
    let verified = if file.size > MAX_SIGNATURE_SIZE {
        let message = format!("`{}` has {} bytes, past the limit of 64 MiB for a signature", file.label, file.size);
        Err(Error::new(ErrorKind::InvalidFormat, message, "sign fewer files, or larger parts of them"))
    } else {
        let verified = verify(&file.context, RawSignature { label: file.label.clone(), prefix, text }, manifest).await;
        if verified.is_err() {
            // It may have been damaged on the way, and must not then stay in the cache.
            reread_document(&file).await?;
        }
        verified
    };
    if file.lacks_etag() {
        file.discard();
    }
    // A signature above the folder may be that of another model. Trusted roots then go by MEGA signatures.
    let is_for_this_folder = verified.as_ref().is_ok_and(|signature| !signature.files.is_empty());
    if is_from_above && !is_for_this_folder && file.context.options.signed_by.is_none() {
        return Ok(SignatureState::default());
    }
    let cached_file = (file.uses_cache() && !file.lacks_etag() && verified.is_ok()).then_some(file);
    Ok(SignatureState { cached_file, ..SignatureState::of(verified) })
}

async fn verify(
    context: &Arc<Context>,
    raw: RawSignature,
    manifest: Option<Arc<Manifest>>,
) -> Result<TrustedSignature> {
    let context = context.clone();
    blocking(move || TrustedSignature::verify(raw, &context.options, manifest.as_deref())).await
}

/// The `model.sig` among the companions of `files`, if the cache has it. A prefetch takes it like any other file.
fn cached_companion(files: &FileSet) -> Option<&Arc<SourceFile>> {
    files.companions.iter().flatten().find(|file| file.name == SIGNATURE && file.is_on_disk())
}

/// Whether the cache has a signature for the version `id`, which has `files`.
pub(in crate::resolve) fn has_cached_signature(context: &Context, id: &ModelId, files: &FileSet) -> bool {
    cached_companion(files).is_some() || saved_signature(context, id).is_some()
}

/// Verifies the signature that the cache has for the version `id`, which has `files`. The store is not asked.
pub(in crate::resolve) async fn cached_signature(
    context: &Arc<Context>,
    id: &ModelId,
    files: &FileSet,
) -> Result<SignatureState> {
    let manifest = files.manifest.parsed.clone();
    if let Some(raw) = saved_signature(context, id) {
        return Ok(SignatureState::of(verify(context, raw, manifest).await));
    }
    if let Some(file) = cached_companion(files) {
        return verify_found(Some(read_file(file.clone(), String::new()).await?), manifest).await;
    }
    if context.options.signed_by.is_none() {
        return Ok(SignatureState::default());
    }
    let message = format!("the cached version of `{}` was fetched without its `{SIGNATURE}`", files.folder);
    let kind = if files.folder.is_offline(context) { ErrorKind::Offline } else { ErrorKind::AccessDenied };
    Err(Error::new(kind, message, "run once with --signed-by while the store has the signed model, and can be reached"))
}
