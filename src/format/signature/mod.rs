//! OpenSSF model signatures: the file `model.sig`, as the `model_signing` tool writes it.
//!
//! It is a Sigstore [`Bundle`]. That holds a signed statement, which lists the [`SignedFiles`] of a folder, each with
//! its [`FileDigest`]. The statement is parsed only once one of the trusted [`Signers`] is known to have signed it.

mod bundle;
mod digest;
mod signers;
mod statement;

pub(crate) use self::bundle::{Bundle, MAX_SIGNATURE_SIZE, SIGNATURE};
pub(crate) use self::digest::{DigestCheck, FileDigest};
pub(crate) use self::signers::{CODE_SIGNING, Roots, Signers, certificates};
pub(crate) use self::statement::SignedFiles;
