//! The weight formats that mega reads. A new format is entered here.
//!
//! Names and content are used apart. Names decide which files of a folder are chosen. Then a file's first bytes decide
//! how it is parsed, whatever it is called.

use super::placeholder::checked_start;
use super::{Header, HeaderBytes, Parsed, Stop, gguf, mega, pytorch, safetensors};
use crate::ErrorKind;

/// Parses the header of a weight file, in the format that its first bytes show.
pub(crate) fn parse_header(file: &HeaderBytes) -> Parsed<Header> {
    match checked_start(file)? {
        [b'M', b'E', b'G', b'A', ..] => mega::parse(file),
        [b'M', b'G', b'K', b'V', ..] => mega::kv::parse(file),
        [b'G', b'G', b'U', b'F', ..] => gguf::parse(file),
        // safetensors starts with a length, which could happen to spell the ZIP signature below.
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => safetensors::parse(file),
        [b'P', b'K', 3, 4, ..] => pytorch::parse_zip(file),
        start if pytorch::is_legacy(start) => pytorch::parse_legacy(file),
        start if is_tar(start) => {
            let hint = "unpack it; or if PyTorch 0.1 wrote it, load it there and save it again";
            Err(Stop::unsupported("is a tar archive", hint))
        }
        // safetensors has no signature, so it comes last.
        _ if safetensors::has_plausible_start(file)? => safetensors::parse(file),
        _ => {
            let hint = "name a weight file, an index, or the folder that holds them";
            Err(Stop::refused(ErrorKind::InvalidFormat, "is not a safetensors, MEGA, GGUF or PyTorch file", hint))
        }
    }
}

/// Whether a file whose first four bytes are `start` claims to hold weights, though its extension may stand for any
/// data. These are the signatures of a ZIP archive, an old PyTorch pickle and GGUF.
pub(crate) fn has_weight_signature(start: &[u8]) -> bool {
    matches!(start, b"PK\x03\x04" | b"\x80\x02\x8a\x0a" | b"GGUF")
}

/// A safetensors header, which opens with a brace at offset 8, could have the same word in a tensor's name.
fn is_tar(start: &[u8]) -> bool {
    start.get(257..262) == Some(b"ustar") && start[8] != b'{'
}

/// How the files of a format are named.
pub(super) struct FormatNames {
    /// The word before `.index.json` in the name of its index, if it has one.
    pub index: Option<&'static str>,
    /// The extensions of its weight files, without the dot.
    pub extensions: &'static [&'static str],
    /// Whether several files without numbers are read as one model. If not, they are alternatives.
    pub combines_files: bool,
}

/// The formats that can be chosen from a folder, the most preferred first. MEGA has two rows, since its index is
/// preferred to safetensors and its files without an index are not.
pub(super) const FORMAT_NAMES: [FormatNames; 5] = [
    FormatNames { index: Some("mega"), extensions: &[], combines_files: true },
    FormatNames { index: Some("safetensors"), extensions: &["safetensors"], combines_files: true },
    FormatNames { index: None, extensions: &["mega"], combines_files: true },
    FormatNames { index: None, extensions: &["gguf"], combines_files: false },
    PYTORCH_NAMES,
];

pub(super) const PYTORCH_NAMES: FormatNames =
    FormatNames { index: Some("bin"), extensions: &["bin", "pt", "pth", "ckpt"], combines_files: false };

/// The extensions of files that can be loaded by name, but are never chosen from a folder.
pub(super) const UNCHOSEN_EXTENSIONS: [&str; 1] = ["megakv"];

/// The extensions that no other format uses. A file that has one and cannot be parsed is broken, whereas a `.bin` may
/// just belong to another runtime.
pub(super) const EXCLUSIVE_EXTENSIONS: [&str; 4] = ["safetensors", "gguf", "mega", "megakv"];

/// The index of a diffusers pipeline, which names its components.
pub(crate) const PIPELINE_INDEX: &str = "model_index.json";

/// The names that are tried where a folder cannot be listed: first all of one row, then all of the next.
pub(crate) const USUAL_WEIGHTS: [&[&str]; 2] = [
    &["model.safetensors", "model.safetensors.index.json", "model.mega", "model.mega.index.json"],
    &[
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.mega.index.json",
        "diffusion_pytorch_model.bin",
        "consolidated.safetensors",
        "adapter_model.safetensors",
        "model.gguf",
        "pytorch_model.bin.index.json",
        "pytorch_model.bin",
        "model.pt",
        "model.pth",
        PIPELINE_INDEX,
    ],
];
