//! What `torch.save` writes: a pickle that describes tensors, and the storages that they are views of.
//!
//! Both lie in a ZIP archive, or in a legacy file, from before PyTorch 1.6, one after the other. The pickle is read as
//! data and never run.

mod opcodes;
mod pickle;
mod tensors;
mod zip;

use std::collections::HashMap;

use self::pickle::{Node, Pickle};
use self::tensors::FoundTensor;
use self::zip::Archive;
use super::cursor::Cursor;
use super::{Extent, Header, HeaderBytes, Parsed, Stop, TensorLayout, View};
use crate::ErrorKind;

/// The number that the first pickle of a legacy file holds, with its opcode.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// The same number as pickle protocols 0 and 1 write it, in decimal.
const LEGACY_MAGIC_AS_TEXT: &[u8] = b"L119547037146038801333356L\n.";

/// Whether `start`, the first bytes of a file, are those of a legacy file.
pub(super) fn is_legacy(start: &[u8]) -> bool {
    match start {
        [0x80, 2 | 3, rest @ ..] if rest.starts_with(LEGACY_MAGIC) => true,
        // From protocol 4 on, the length of a frame comes first.
        [0x80, _, 0x95, _, _, _, _, _, _, _, _, rest @ ..] => rest.starts_with(LEGACY_MAGIC),
        _ => start.starts_with(LEGACY_MAGIC_AS_TEXT),
    }
}

/// Parses an archive, which has the pickle in `data.pkl` and each storage in `data/KEY`.
pub(super) fn parse_zip(file: &HeaderBytes) -> Parsed<Header> {
    let archive = Archive::read(file)?;
    let Some(pickle_entry) = archive.entries.get("data.pkl") else {
        return Err(Stop::invalid("it is a ZIP archive, but has no `data.pkl` as PyTorch's do"));
    };
    // Both are asked for together, which saves a round trip. Older archives have no `byteorder`.
    let wanted: Vec<_> = archive.entries.get("byteorder").into_iter().chain([pickle_entry]).collect();
    let mut contents = archive.contents(&wanted)?;
    let pickle_bytes = HeaderBytes::whole(contents.pop().unwrap_or_default());
    if contents.pop().is_some_and(|byte_order| byte_order != b"little") {
        return Err(big_endian());
    }
    let pickle = pickle::read(&mut Cursor::new(&pickle_bytes)).map_err(|stop| match stop {
        // The cursor would call the file truncated, but only the pickle is.
        Stop::Refused(refusal) if refusal.kind == ErrorKind::Corrupt => Stop::invalid("its pickle ends early"),
        stop => stop,
    })?;
    let mut header = build_header(&pickle, |keys| {
        let entry = |key: &&str| archive.entries.get(&format!("data/{key}")).ok_or_else(|| missing_storage(key));
        archive.locate(&keys.iter().map(entry).collect::<Parsed<Vec<_>>>()?)
    })?;
    header.len = pickle_bytes.size + file.size - archive.directory_start;
    header.finish(0..file.size)
}

/// Parses a legacy file, which has five pickles and then the storages.
pub(super) fn parse_legacy(file: &HeaderBytes) -> Parsed<Header> {
    let mut cursor = Cursor::new(file);
    let _magic = pickle::read(&mut cursor)?;
    let _version = pickle::read(&mut cursor)?;
    let system = pickle::read(&mut cursor)?;
    let pickle = pickle::read(&mut cursor)?;
    let storage_order = pickle::read(&mut cursor)?;
    if matches!(system.lookup(system.root, "little_endian"), Some(Node::Bool(false))) {
        return Err(big_endian());
    }
    // Check the tensors before the storages are measured, so that the error for an unknown dtype names a tensor.
    tensors::find(&pickle)?;

    let storages = tensors::storages(&pickle);
    let malformed = || Stop::invalid("its list of storages does not fit its pickle");
    let mut extents = HashMap::new();
    let mut end = cursor.at;
    for key in storage_order.list(storage_order.root).ok_or_else(malformed)? {
        let storage = storage_order.text(*key).and_then(|key| storages.get(key)).ok_or_else(malformed)?;
        let Some(size) = storage.size() else {
            let hint = "convert it in PyTorch, and save it again";
            return Err(Stop::unsupported("has a storage of an unknown dtype", hint));
        };
        // Eight bytes before each storage hold its number of elements. The pickle gives that too, so they are skipped.
        let extent = Extent::plain(end.saturating_add(8), size);
        end = extent.range.end;
        extents.insert(storage.key, extent);
    }
    if end > file.size {
        return Err(Stop::truncated(end, file.size));
    }
    let mut header = build_header(&pickle, |keys| {
        keys.iter().map(|key| extents.remove(*key).ok_or_else(|| missing_storage(key))).collect()
    })?;
    header.len = cursor.at;
    header.finish(0..file.size)
}

fn big_endian() -> Stop {
    Stop::unsupported("was saved on a big-endian machine", "load it in PyTorch on this one, and save it again")
}

fn missing_storage(key: &str) -> Stop {
    Stop::invalid(format_args!("it lacks the storage `{key}`, which its pickle names"))
}

/// The header for the tensors in `pickle`. `locate` is given the keys of their storages, and returns an extent for
/// each.
fn build_header(pickle: &Pickle<'_>, locate: impl FnOnce(&[&str]) -> Parsed<Vec<Extent>>) -> Parsed<Header> {
    let found = tensors::find(pickle)?;
    let mut keys = Vec::new();
    let mut extent_of_key = HashMap::new();
    for tensor in &found {
        extent_of_key.entry(tensor.storage_key).or_insert_with(|| {
            keys.push(tensor.storage_key);
            keys.len() - 1
        });
    }
    let warning = check_left_out(pickle, keys.len())?;
    let mut header = Header { extents: locate(&keys)?, warning, ..Header::default() };
    for FoundTensor { info, view, storage_key } in found {
        let extent = extent_of_key[storage_key];
        let storage_size = header.extents[extent].size;
        if view.end().is_none_or(|end| end > storage_size) {
            return Err(Stop::invalid(format_args!("tensor `{}` reaches past the end of its storage", info.name)));
        }
        let fills_storage = info.size == storage_size && view == View::row_major(&info);
        let view = if fills_storage { None } else { Some(Box::new(view)) };
        header.tensors.push(TensorLayout { info, extents: extent..extent + 1, view });
    }
    Ok(header)
}

/// Looks for data in `pickle` that cannot be loaded, given that its tensors use `used_storages` of the storages.
/// Returns a warning about such data, or refuses the file if it has nothing else.
fn check_left_out(pickle: &Pickle<'_>, used_storages: usize) -> Parsed<Option<String>> {
    let unused_storages = tensors::storages(pickle).len() - used_storages;
    if used_storages == 0 && unused_storages > 0 {
        let what = "has its tensors inside an object, such as a whole module or TorchScript";
        return Err(Stop::unsupported(what, "save `module.state_dict()` instead"));
    }
    if used_storages == 0 && tensors::has_arrays(pickle) {
        let hint = "save them as tensors, with `torch.from_numpy`";
        return Err(Stop::unsupported("holds NumPy arrays, and no tensors", hint));
    }
    Ok(match (unused_storages, tensors::count_named_arrays(pickle)) {
        (0, 0) => None,
        (0, arrays) => Some(format!("has NumPy arrays beside its tensors ({arrays}), which are left out")),
        (more, _) => {
            Some(format!("has {more} more storages inside other objects or under odd keys, which are left out"))
        }
    })
}
