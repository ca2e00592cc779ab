//! Compares the bytes of a version's files with its signature, or arranges for each read of them to do so.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::base::runtime::Task;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::resolve::file_set::FileSet;
use crate::resolve::signature_state::{TrustedSignature, is_exempt};
use crate::resolve::source::{Address, Need, Purpose};
use crate::transfer::{self, Caching, Goal, Plan, Recheck};

/// The check, under way, of the small files that a load does not read itself.
pub(in crate::resolve) type UnreadCheck = Task<Result<()>>;

/// Gives signed block hashes to those of `files` that `purpose` uses, which may replace them. Their names must have
/// been checked. `is_from_records` says that the version came from the cache, without the store.
///
/// A load has no use for the config, the tokenizer and the code. Its caller is about to read them in some other way,
/// though, so they are checked too. The caller must wait for that check before it returns anything.
pub(in crate::resolve) async fn check_contents(
    context: &Arc<Context>,
    signature: &Arc<TrustedSignature>,
    files: &mut FileSet,
    purpose: Purpose,
    is_from_records: bool,
) -> Result<Option<UnreadCheck>> {
    let need = purpose.need();
    let is_weights = |file: &SourceFile| files.shards.iter().chain(&files.indexes).any(|it| it.name == file.name);
    let mut used = files.needed(need);
    used.retain(|file| !is_exempt(&file.name) || (purpose != Purpose::RawFile && is_weights(file)));
    let footprint = used.iter().filter(|file| file.is_remote()).map(|file| file.size).sum();
    for file in &used {
        file.footprint.store(footprint, Relaxed);
    }

    let mut unread_check = None;
    if need == Need::Weights {
        let mut unread = files.known_companions(need).unwrap_or_default();
        unread.retain(|file| {
            let is_at_hand = !is_from_records || file.is_on_disk();
            is_at_hand && !is_exempt(&file.name) && layout::is_for_config_calls(&file.name, file.size)
        });
        let (shared, signature) = (context.clone(), signature.clone());
        unread_check = Some(context.spawn(async move { check_now(&shared, &signature, unread).await })?);
    }

    let caching = if purpose.ignores_manifest() { Caching::Off } else { Caching::On };
    let signed = with_signed_blocks(context, signature, used, caching).await?;
    if need != Need::Weights {
        // A local file is handed over or copied as it is, so no later read would compare it with those hashes.
        check_local_blocks(context, signature, &signed).await?;
    }
    let by_name: HashMap<_, _> = signed.iter().map(|file| (&*file.name, file)).collect();
    for file in files.shards.iter_mut().chain(&mut files.indexes).chain(files.companions.iter_mut().flatten()) {
        if let Some(signed) = by_name.get(&*file.name) {
            *file = Arc::clone(signed);
        }
    }
    Ok(unread_check)
}

/// Fails unless `signature` covers `files`, which are in `folder`, and they match it. This is for files that were
/// opened apart from their version's. It adds nothing to the cache.
pub(crate) async fn check_other_files(
    context: &Arc<Context>,
    signature: &TrustedSignature,
    folder: &Address,
    mut files: Vec<Arc<SourceFile>>,
) -> Result<()> {
    files.retain(|file| !is_exempt(&file.name) && !file.verifier.is_signed());
    signature.check_covers(folder, files.iter().map(|file| &*file.name))?;
    let signed = with_signed_blocks(context, signature, files, Caching::Off).await?;
    check_local_blocks(context, signature, &signed).await
}

/// `files`, all of which the signature covers, each with signed block hashes. The order may differ.
async fn with_signed_blocks(
    context: &Arc<Context>,
    signature: &TrustedSignature,
    files: Vec<Arc<SourceFile>>,
    caching: Caching,
) -> Result<Vec<Arc<SourceFile>>> {
    let mut signed = Vec::new();
    let mut to_hash = Vec::new();
    for file in files {
        let digest = signature.digest(&file.name).expect("the names have been checked");
        let is_contradicted = file.manifest_checksums().is_some_and(|checksums| digest.contradicts(checksums));
        if is_contradicted || !digest.allows_size(file.size) {
            return Err(file.signature_mismatch());
        }
        file.check_not_rejected()?;
        if is_in_signed_manifest(signature, &file) {
            file.verifier.record_signed();
            signed.push(file);
        } else {
            to_hash.push((file, digest));
        }
    }
    signed.extend(transfer::hash_against_signature(context, to_hash, caching).await?);
    Ok(signed)
}

fn is_in_signed_manifest(signature: &TrustedSignature, file: &SourceFile) -> bool {
    signature.covers_manifest && file.manifest_checksums().is_some()
}

/// Reads those of `files` that are local and have not just been hashed whole, and compares them with their block
/// hashes.
async fn check_local_blocks(
    context: &Arc<Context>,
    signature: &TrustedSignature,
    files: &[Arc<SourceFile>],
) -> Result<()> {
    let unread = files.iter().filter(|file| file.is_local() && is_in_signed_manifest(signature, file));
    let plans = unread.map(|file| Plan::whole(file).uncounted()).collect();
    transfer::run(context, plans, Goal::Cache(Recheck::All)).await.map(drop)
}

/// Fails unless `files`, which nothing else is going to read, match the signature.
async fn check_now(
    context: &Arc<Context>,
    signature: &TrustedSignature,
    mut files: Vec<Arc<SourceFile>>,
) -> Result<()> {
    files = with_signed_blocks(context, signature, files, Caching::On).await?;
    check_local_blocks(context, signature, &files).await?;
    // An object that has the ETag in a signed manifest is the one that was signed, and need not be fetched.
    let is_known = |file: &SourceFile| is_in_signed_manifest(signature, file) && file.has_etag_in_manifest();
    files.retain(|file| file.manifest_checksums().is_some() && !file.is_on_disk() && !is_known(file));
    let plans = files.iter().map(|file| Plan::whole(file).uncounted()).collect();
    transfer::run(context, plans, Goal::Memory).await.map(drop)
}
