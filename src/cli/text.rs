//! Pieces of output that several subcommands share.

use serde_json::{Map, Value, json};

use super::console::print_line;
use crate::base::error::{printable, size, some_of};
use crate::{Stats, TensorInfo};

/// Follows the list of files that a prefetch left out.
pub(super) const HOW_TO_CHOOSE_FILES: &str = "; see --all and --files";

/// Prints the files that were left out, followed by `advice`, if there are any.
pub(super) fn print_left_out(paths: &[String], advice: &str) {
    if !paths.is_empty() {
        print_line(&format!("mega: left out {}{advice}", printable(&some_of(paths))));
    }
}

/// The dtype and shape of each tensor, by name.
pub(super) fn tensors_json(infos: &[TensorInfo]) -> Map<String, Value> {
    infos.iter().map(|info| (info.name.clone(), json!({"dtype": info.dtype.name(), "shape": info.shape}))).collect()
}

/// Such as "291 tensors, 16.1 GB, from 4 shards".
pub(super) fn tensors_summary(infos: &[TensorInfo], files: &[String]) -> String {
    let names = files.iter().map(|file| printable(file.rsplit('/').next().unwrap_or(file)));
    let from = if files.len() > 2 { format!("{} shards", files.len()) } else { some_of(names) };
    format!(
        "{}, {}, from {from}",
        counted(infos.len() as u64, "tensor"),
        size(infos.iter().map(|info| info.size).sum())
    )
}

/// A line on how much was fetched and how much came from the cache. Empty if neither was used.
pub(super) fn traffic_line(stats: &Stats) -> String {
    if stats.requests == 0 && stats.bytes_from_cache == 0 {
        return String::new();
    }
    let retries = if stats.retries > 0 { format!(" ({} repeated)", stats.retries) } else { String::new() };
    let (fetched, cached) = (size(stats.bytes_fetched), size(stats.bytes_from_cache));
    let mut line =
        format!("{fetched} fetched in {}{retries}, {cached} from the cache", counted(stats.requests, "request"));
    if stats.bytes_saved > 0 {
        line += &format!(", {} saved by patches and packs", size(stats.bytes_saved));
    }
    line + "\n"
}

/// Such as "1 file" and "2 files".
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
