//! What `torch.save` writes: a pickle that describes tensors, and the storages that they view. These lie in a ZIP
//! archive, or in files from before PyTorch 1.6, one after the other.

mod pickle;
mod tensors;
mod zip;

use std::collections::HashMap;

use self::pickle::{Node, Pickle};
use self::zip::Archive;
use super::cursor::Cursor;
use super::{Extent, Header, HeaderBytes, Parsed, Stop, TensorLayout, View};
use crate::ErrorKind;

/// The first pickle of the older layout holds this number.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// Protocols 0 and 1 write it in decimal.
const LEGACY_MAGIC_AS_TEXT: &[u8] = b"L119547037146038801333356L\n.";

pub(super) fn is_legacy(start: &[u8]) -> bool {
    if start.starts_with(LEGACY_MAGIC_AS_TEXT) {
        return true;
    }
    // From protocol 4 on, a frame's length comes first.
    matches!(start, [0x80, 2 | 3, rest @ ..] | [0x80, _, 0x95, _, _, _, _, _, _, _, _, rest @ ..] if rest.starts_with(LEGACY_MAGIC))
}

fn big_endian() -> Stop {
    Stop::unsupported("was saved on a big-endian machine", "load it in PyTorch on this one, and save it again")
}

pub(super) fn parse_zip(edges: &HeaderBytes) -> Parsed<Header> {
    let archive = Archive::read(edges)?;
    let Some(pickle) = archive.entries.get("data.pkl") else {
        return Err(Stop::invalid("it is a ZIP archive, but has no `data.pkl` as PyTorch's do"));
    };
    let wanted: Vec<_> = archive.entries.get("byteorder").into_iter().chain([pickle]).collect();
    let mut contents = archive.contents(&wanted)?;
    let bytes = HeaderBytes::whole(contents.pop().unwrap_or_default());
    if contents.iter().any(|order| order != b"little") {
        return Err(big_endian());
    }
    let pickle = pickle::read(&mut Cursor::new(&bytes)).map_err(|stop| match stop {
        Stop::Refused(refusal) if refusal.kind == ErrorKind::Corrupt => Stop::invalid("its pickle ends early"),
        stop => stop,
    })?;
    let header = assemble(&pickle, |keys| {
        let entry = |key: &&str| archive.entries.get(&format!("data/{key}")).ok_or_else(|| absent(key));
        archive.locate(&keys.iter().map(entry).collect::<Parsed<Vec<_>>>()?)
    })?;
    Header { len: bytes.size + edges.size - archive.directory, ..header }.finish(0..edges.size)
}

pub(super) fn parse_legacy(edges: &HeaderBytes) -> Parsed<Header> {
    let mut cursor = Cursor::new(edges);
    let mut next = || pickle::read(&mut cursor);
    let (_magic, _version, system, pickle, order) = (next()?, next()?, next()?, next()?, next()?);
    if matches!(system.lookup(system.root, "little_endian"), Some(Node::Bool(false))) {
        return Err(big_endian());
    }
    // Before the storages are measured, so that one of an unknown dtype is named by its tensor.
    tensors::find(&pickle)?;
    let (storages, mut placed, mut end) = (tensors::storages(&pickle), HashMap::new(), cursor.at);
    let malformed = || Stop::invalid("its list of storages does not fit its pickle");
    for key in order.list(order.root).ok_or_else(malformed)? {
        let storage = order.text(*key).and_then(|key| storages.get(key)).ok_or_else(malformed)?;
        let unknown =
            || Stop::unsupported("has a storage of an unknown dtype", "convert it in PyTorch, and save it again");
        // Each follows its count of elements, which the pickle gives too.
        let extent = Extent::plain(end.saturating_add(8), storage.size().ok_or_else(unknown)?);
        end = extent.range.end;
        placed.insert(storage.key, extent);
    }
    if end > edges.size {
        return Err(Stop::truncated(end, edges.size));
    }
    let header =
        assemble(&pickle, |keys| keys.iter().map(|key| placed.remove(*key).ok_or_else(|| absent(key))).collect())?;
    Header { len: cursor.at, ..header }.finish(0..edges.size)
}

fn absent(key: &str) -> Stop {
    Stop::invalid(format_args!("it lacks the storage `{key}`, which its pickle names"))
}

/// The directory of the tensors in `pickle`. `locate` finds the storages with the keys that it is given.
fn assemble(pickle: &Pickle<'_>, locate: impl FnOnce(&[&str]) -> Parsed<Vec<Extent>>) -> Parsed<Header> {
    let (found, mut keys, mut places) = (tensors::find(pickle)?, Vec::new(), HashMap::new());
    for tensor in &found {
        places.entry(tensor.storage).or_insert_with(|| {
            keys.push(tensor.storage);
            keys.len() - 1
        });
    }
    let hidden = tensors::storages(pickle).len() - keys.len();
    if found.is_empty() && hidden > 0 {
        let what = "has its tensors inside an object, such as a whole module or TorchScript";
        return Err(Stop::unsupported(what, "save `module.state_dict()` instead"));
    }
    if found.is_empty() && tensors::has_arrays(pickle) {
        return Err(Stop::unsupported(
            "holds NumPy arrays, and no tensors",
            "save them as tensors, with `torch.from_numpy`",
        ));
    }
    let warning = match (hidden, tensors::count_named_arrays(pickle)) {
        (0, 0) => None,
        (0, arrays) => Some(format!("has NumPy arrays beside its tensors ({arrays}), which are left out")),
        _ => Some(format!("has {hidden} more storages inside other objects or under odd keys, which are left out")),
    };
    let mut header = Header { extents: locate(&keys)?, warning, ..Header::default() };
    for tensors::Found { info, view, storage } in found {
        let place = places[storage];
        let size = header.extents[place].size;
        if view.end().is_none_or(|end| end > size) {
            return Err(Stop::invalid(format_args!("tensor `{}` reaches past the end of its storage", info.name)));
        }
        let is_whole = info.size == size && view == View::row_major(&info);
        header.tensors.push(TensorLayout { info, extents: place..place + 1, view: (!is_whole).then(|| view.into()) });
    }
    Ok(header)
}
