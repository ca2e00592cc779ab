//! Reads one small tensor on the caller's own thread, since handing it to another would take ten times as long.
//!
//! It applies once an ordinary read has settled all else: the model's version, the file's checksums and its backend.

use crate::file::Evidence;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::read::loaded::Loaded;
use crate::read::options::ReadOptions;
use crate::read::reader::ModelReader;
use crate::read::request::TensorRequest;
use crate::transfer::{SMALL_READ, read_small};
use crate::{Backend, Device, Tensor};

/// The result of `request`, or `None` if it has to be read in the ordinary way. That also reports any failure.
pub(super) fn read(reader: &ModelReader, request: &TensorRequest, options: ReadOptions) -> Option<Loaded> {
    let size = request.info.size;
    let is_plain = options.device == Device::Cpu && !options.borrow && !options.verify;
    if !is_plain || size > SMALL_READ || !reader.is_final() {
        return None;
    }
    let context = reader.context();
    context.check_process().ok()?;
    let (shard, checker) = (&reader.model.shards[request.id.shard], &reader.checkers[request.id.shard]);
    let mut route = reader.log.route_of(&shard.file.label).filter(|route| route.backend == Backend::NoGds)?;
    let range = request.range_in_file()?;
    if shard.has_required_signature || checker.has_unmarked_checksums() {
        return None;
    }

    let mut buffer = Buffer::with_len(size).ok()?;
    if !read_small(&shard.file, range.start, &mut buffer) {
        return None;
    }
    let reporter = &context.reporter;
    reporter.meters.calls.start_named("read");
    reporter.meters.calls.add_bytes(size);
    reporter.add_total(size);
    reporter.add_done(size);
    if shard.file.is_remote() {
        reader.count_small_read(size);
    }

    let header = &request.header;
    let has_own_checksum =
        header.plain_extent(request.layout())?.checksum.is_some() || !header.payload_checks.is_empty();
    let verdict = shard.file.verifier.verdict(Evidence { were_seen: true, passed_own_checksums: has_own_checksum });
    route.checked_by = verdict.so_far();
    reader.log.add(&route, verdict);
    let tensor = Tensor { info: request.info.clone(), data: Memory::Host(buffer) };
    Some(Loaded::new(vec![tensor], vec![route], &reader.model))
}
