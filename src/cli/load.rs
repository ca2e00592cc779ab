//! `mega load`: loads a model into memory, and reports how it was read, whether it was verified, and what limited it.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::args::Load;
use super::invocation::Invocation;
use super::output::Output;
use super::text::{tensors_json, tensors_summary, traffic_line};
use crate::base::error::{printable, size};
use crate::base::os;
use crate::base::runtime::{Process, all, blocking};
use crate::{
    Backend, CheckedBy, Chooser, Device, GdsMode, Model, Pattern, ReadOptions, Result, Route, Stage, Stats, Tensor,
    block_on,
};

pub(super) fn load(invocation: &mut Invocation<'_>, arguments: &Load) -> Result<Output> {
    let options = ReadOptions { device: arguments.device.parse()?, verify: arguments.verify, ..ReadOptions::default() };
    let choose = |model: &Model| {
        model.tensors().map(|info| info.name.clone()).filter(|name| Pattern::choose(&arguments.include, name)).collect()
    };
    let chooser = if arguments.include.is_empty() { Chooser::All } else { Chooser::Pure };
    let source = invocation.common.source(&arguments.source);
    let loaded = invocation.console.wait_for(invocation.loader.load_with(source, options, choose, chooser))?;
    if loaded.tensors.is_empty() && !arguments.include.is_empty() {
        return Err(Pattern::unmatched(&arguments.include));
    }
    let stats = invocation.loader.stats();
    let infos: Vec<_> = loaded.tensors.iter().map(|tensor| tensor.info().clone()).collect();
    let digests = if arguments.digest { digests(loaded.tensors)? } else { Vec::new() };

    // For many tensors, this takes more memory than all else.
    let mut tensors = tensors_json(if invocation.common.json || arguments.digest { &infos } else { &[] });
    let mut text = String::new();
    for ((name, tensor), digest) in tensors.iter_mut().zip(digests) {
        text += &format!("{digest}  {}\n", printable(name));
        tensor["sha256"] = digest.into();
    }
    let checks = if loaded.verified { "verified" } else { "not verified" };
    let stale = if loaded.stale { ", stale" } else { "" };
    let files: Vec<_> = loaded.routes.iter().map(|route| route.file.clone()).collect();
    let what = tensors_summary(&infos, &files);
    let backend = loaded.backend.to_string();
    let device = options.device;
    let how = match loaded.routes.iter().find_map(|route| route.gds_mode) {
        Some(GdsMode::Compat) => "cuFile in compat mode, not GPUDirect".into(),
        Some(GdsMode::Unknown) if loaded.backend == Backend::Gds => "gds, or compat mode where cuFile chose it".into(),
        _ => backend.clone(),
    };
    text += &format!("loaded {what} to {device} in {:.2} s ({how}, {checks}{stale})\n", stats.seconds);
    text += &format!("version {}\n", loaded.version);
    text += advice_on_checks(&loaded.routes, arguments);
    text += &traffic_line(&stats);
    text += &bottleneck_line(&stats, device);
    let routes: Vec<_> = loaded.routes.iter().map(Route::to_json).collect();
    let json = json!({
        "backend": backend, "verified": loaded.verified, "stale": loaded.stale, "version": loaded.version,
        "routes": routes, "tensors": tensors, "stats": stats,
    });
    Ok(Output::new(json, text))
}

/// A line on what would have made the load verified. Empty if every file was checked.
fn advice_on_checks(routes: &[Route], arguments: &Load) -> &'static str {
    match routes.iter().find(|route| route.checked_by == CheckedBy::None) {
        None => "",
        Some(route) if !arguments.verify && !matches!(route.backend, Backend::NoGds | Backend::Unified) => {
            "this backend checks nothing; --verify checks the files first\n"
        }
        Some(_) if !arguments.verify && !arguments.include.is_empty() => {
            "no checksum covers these parts; `mega manifest` adds ones that do, and --verify reads the whole files\n"
        }
        Some(_) => "the source has no checksums to compare with; `mega manifest` or `mega push` adds them\n",
    }
}

/// The SHA-256 of each tensor, in hexadecimal.
fn digests(tensors: Vec<Tensor>) -> Result<Vec<String>> {
    let digest = |tensor: Tensor| {
        blocking(move || {
            let mut hash = Sha256::new();
            tensor.data.visit(|piece| hash.update(piece)).map(|()| hex::encode(hash.finalize()))
        })
    };
    block_on(Process::current()?.spawn(all(tensors.into_iter().map(digest).collect(), os::cores())))
}

/// A line on the stage that limited the load's speed. Empty if that is not known.
fn bottleneck_line(stats: &Stats, device: Device) -> String {
    let Some(stage) = stats.limit else { return String::new() };
    let what = match stage {
        Stage::Network if stats.bytes_fetched < 1_000_000 => {
            return format!("limited by waiting for the store: {:.2} s\n", stats.network.busy_seconds);
        }
        Stage::Network => "the network",
        Stage::DiskReads => "reading from the disk or the page cache",
        Stage::DiskWrites => "writing to the cache",
        Stage::Hashing => "hashing",
        Stage::Decoding => "decoding patches and packs",
        Stage::Copies if device == Device::Cpu => "copying into memory",
        Stage::Copies => "copying to the GPU",
    };
    let busy = stats.of(stage).busy_seconds;
    let rate = size(stats.of(stage).busy_bandwidth as u64);
    format!("limited by {what}: busy for {busy:.2} s, at {rate}/s\n")
}
