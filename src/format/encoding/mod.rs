//! Patches and packs: other encodings of a file's blocks, which take fewer bytes. `docs/patches.md` has the format.
//!
//! Both are one kind of object. It has a *record* for each block of the file, and then a [`Table`].
//!
//! - In a pack, a record decodes to the block itself.
//! - In a patch, it decodes to the block XORed with ranges of other files, its *bases*. The table says which ranges.
//!
//! A record is a run of [frames](frame), which compress byte [planes]. Nothing here is trusted: the decoders are
//! bounded, and a reader compares what it has decoded with the manifest's hash of the block.

mod frame;
pub(crate) mod planes;
mod table;

pub(crate) use self::frame::{Decoder, Encoder, FrameReader, Piece, TILE, xor};
pub(crate) use self::table::{MAX_TABLE_SIZE, Segment, Table};
