//! What is known of a folder's `model.sig`, and the copy of it that the cache keeps for use without the store.
//!
//! The cache never remembers that a signature was trusted. Each open verifies it again, with the keys of that run.

use std::sync::Arc;

use mega_cache::{Key, ModelId, OwnedPath};
use serde::{Deserialize, Serialize};

use super::source::Address;
use crate::base::error::some_of;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{MANIFEST, Manifest};
use crate::format::signature::{Bundle, FileDigest, Roots, SIGNATURE, SignedFiles, Signers};
use crate::{Error, ErrorKind, Options, Result};

/// A `model.sig` that has not been verified. It is also the form in which the cache keeps one, which is fixed.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RawSignature {
    /// Its path or URL.
    pub label: String,
    /// The path from its own folder to the model's: empty, or ending in a slash.
    pub prefix: String,
    pub text: String,
}

/// A signature that the user's keys or roots vouch for, as far as it concerns one folder.
pub(crate) struct TrustedSignature {
    raw: RawSignature,
    /// By their paths below the model's folder.
    pub(super) files: SignedFiles,
    /// Whether it covers the folder's manifest, whose block hashes are then as good as signed.
    pub(super) covers_manifest: bool,
    /// Whether its certificate leads to the trusted roots.
    leads_to_roots: bool,
}

/// Whether the file at `path` needs no signature: it is the signature itself, or mega's own record of the folder.
pub(crate) fn is_exempt(path: &str) -> bool {
    path == SIGNATURE || layout::is_bookkeeping(path)
}

/// Fails if the keys or the roots in `options` cannot be read.
pub(super) fn check_signers(options: &Options) -> Result<()> {
    options.signed_by.as_deref().map(Signers::parse).transpose()?;
    options.trusted_roots.as_deref().map(Roots::parse).transpose()?;
    Ok(())
}

impl TrustedSignature {
    /// Verifies `raw` with the keys in `options`, or if there are none, with its roots. `manifest` is the folder's.
    pub(super) fn verify(raw: RawSignature, options: &Options, manifest: Option<&Manifest>) -> Result<Self> {
        let bundle = Bundle::parse(raw.text.as_bytes(), &raw.label)?;
        let by_roots = options.trusted_roots.as_deref().map(Roots::parse).transpose()?.map(|it| it.check(&bundle));
        let leads_to_roots = matches!(by_roots, Some(Ok(())));
        let verdict = match &options.signed_by {
            Some(pem) => Signers::parse(pem)?.check(&bundle),
            None => by_roots.expect("a signature is looked for only if there are keys or roots"),
        };
        if let Err(reason) = verdict {
            let hint = "check that the key or the roots are the publisher's, and get a signed copy from them";
            return Err(Error::new(ErrorKind::AccessDenied, format!("`{}` is not trusted: {reason}", raw.label), hint));
        }
        let files = SignedFiles::parse(&bundle.payload, &raw.label)?.below(&raw.prefix);
        // The manifest is written out again, so that what is compared is exactly what was parsed.
        let covers_manifest =
            manifest.zip(files.get(MANIFEST)).is_some_and(|(manifest, digest)| digest.matches(&manifest.to_bytes()));
        Ok(Self { raw, files, covers_manifest, leads_to_roots })
    }

    /// Its path or URL.
    pub(crate) fn label(&self) -> &str {
        &self.raw.label
    }

    /// The paths of the files that it covers.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &str> {
        self.files.paths()
    }

    /// The signed digest of the file at `path`, if it has one.
    pub(crate) fn digest(&self, path: &str) -> Option<&FileDigest> {
        self.files.get(path)
    }

    /// Fails unless it covers all of `paths`, which are those of files in `folder`.
    pub(super) fn check_covers<'a>(&self, folder: &Address, paths: impl Iterator<Item = &'a str>) -> Result<()> {
        let uncovered: Vec<_> = paths.filter(|path| self.digest(path).is_none()).collect();
        if uncovered.is_empty() {
            return Ok(());
        }
        let message = format!("`{folder}` has {}, which `{}` does not cover", some_of(uncovered), self.label());
        let hint = "remove it, or have the model signed again; a prefetch can leave it out with --exclude-files";
        Err(Error::new(ErrorKind::AccessDenied, message, hint))
    }
}

/// The default is for a folder that has no signature, or whose signature nobody has asked about.
#[derive(Clone, Default)]
pub(crate) struct SignatureState {
    pub trusted: Option<Arc<TrustedSignature>>,
    /// Why the folder's `model.sig` is not trusted, if it has one. It is kept until the model has been found, so that a
    /// wrong address is reported as such.
    pub(super) distrust: Option<Error>,
    /// The file that the signature was read from, if that stays in the cache.
    pub(super) cached_file: Option<Arc<SourceFile>>,
}

/// The cache keeps all signatures as records under this key, each named after its model's version.
fn records_key() -> Key {
    Key::of(["signatures"])
}

fn record_name(id: &ModelId) -> Key {
    Key::of([id.source.to_string(), id.version.to_string()])
}

impl SignatureState {
    pub(super) fn of(verified: Result<TrustedSignature>) -> Self {
        match verified {
            Ok(signature) => Self { trusted: Some(Arc::new(signature)), ..Self::default() },
            Err(error) => Self { distrust: Some(error), ..Self::default() },
        }
    }

    /// Whether each weight file needs a MEGA signature of its own: there are trusted roots, and no `model.sig` leads to
    /// them.
    pub fn needs_mega_signatures(&self, options: &Options) -> bool {
        options.trusted_roots.is_some() && !self.trusted.as_ref().is_some_and(|signature| signature.leads_to_roots)
    }

    /// The signature that the files of `folder` must match. `None` if `options` demand none, or leave it to the MEGA
    /// signatures that the `weights` may have.
    pub(crate) fn require<'a>(
        &self,
        options: &Options,
        folder: &Address,
        weights: impl IntoIterator<Item = &'a str>,
    ) -> Result<Option<Arc<TrustedSignature>>> {
        if self.trusted.is_some() {
            return Ok(self.trusted.clone());
        }
        let is_demanded = options.signed_by.is_some();
        match &self.distrust {
            Some(error) if is_demanded || !weights.into_iter().any(|name| name.ends_with(".mega")) => {
                Err(error.clone())
            }
            None if is_demanded => {
                let message = format!("`{folder}` is not signed: it has no `{SIGNATURE}` that can be read");
                let hint = "sign it with `model_signing`, and put the signature beside its files";
                Err(Error::new(ErrorKind::AccessDenied, message, hint))
            }
            _ => Ok(None),
        }
    }

    /// Writes a trusted signature to the cache, as that of the version `id`.
    pub(super) fn save(&self, context: &Context, id: &ModelId, durable: bool) -> Result<()> {
        let Some(signature) = &self.trusted else { return Ok(()) };
        let bytes = serde_json::to_vec(&signature.raw).expect("a signature is plain data");
        Ok(context.cache.put_record(&records_key(), &record_name(id), &bytes, durable)?)
    }

    /// Where [`save`](Self::save) writes it, so that eviction removes it along with the model.
    pub(super) fn saved_path(&self, id: &ModelId) -> Option<OwnedPath> {
        self.trusted.as_ref().map(|_| OwnedPath::record(&records_key(), &record_name(id)))
    }
}

/// The signature that was saved for the version `id`. `None` if there is none, or it is damaged.
pub(super) fn saved_signature(context: &Context, id: &ModelId) -> Option<RawSignature> {
    serde_json::from_slice(&context.cache.record(&records_key(), &record_name(id))?).ok()
}
