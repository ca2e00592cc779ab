//! What all commands share, and load, prefetch, inspect and convert.

use std::path::Path;

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::FAILED;
use super::args::{Common, Convert, Load, Prefetch};
use super::console::{Console, complain, say};
use super::list::{self, Wanted};
use crate::base::error::{printable, size, some_of};
use crate::base::os;
use crate::base::runtime::{Process, all, blocking};
use crate::{
    Backend, CheckedBy, Chooser, ConvertOptions, Device, Error, GdsMode, HeldFolder, Loader, Model, Pattern,
    ReadOptions, Result, Route, Stage, Stats, Tensor, TensorInfo, block_on,
};

/// A result, for programs and for people.
pub(super) struct Report {
    pub json: Value,
    pub text: String,
}

impl Report {
    /// With the exit status, for a command that has a result to show even if it has failed.
    pub fn ending(mut self, failure: Option<Error>) -> (Self, u8) {
        let Some(error) = failure else { return (self, 0) };
        complain(&error);
        self.json["error"] = json!(error);
        (self, FAILED)
    }
}

/// What a command runs with.
pub(super) struct Session<'a> {
    pub loader: &'a Loader,
    pub console: Console,
    pub common: &'a Common,
}

impl Session<'_> {
    pub fn load(mut self, arguments: &Load) -> Result<Report> {
        let options =
            ReadOptions { device: arguments.device.parse()?, verify: arguments.verify, ..ReadOptions::default() };
        let choose = |model: &Model| {
            model
                .tensors()
                .map(|info| info.name.clone())
                .filter(|name| Pattern::choose(&arguments.include, name))
                .collect()
        };
        let chooser = if arguments.include.is_empty() { Chooser::All } else { Chooser::Pure };
        let loaded = self.console.watch(self.loader.load_with(
            self.common.source(&arguments.source),
            options,
            choose,
            chooser,
        ))?;
        if loaded.tensors.is_empty() && !arguments.include.is_empty() {
            return Err(Pattern::unmatched(&arguments.include));
        }
        let (stats, infos): (_, Vec<_>) =
            (self.loader.stats(), loaded.tensors.iter().map(|t| t.info().clone()).collect());
        let digests = if arguments.digest { digests(loaded.tensors)? } else { Vec::new() };

        let (mut tensors, mut text) = (describe(&infos), String::new());
        for ((name, tensor), digest) in tensors.iter_mut().zip(digests) {
            text += &format!("{digest}  {}\n", printable(name));
            tensor["sha256"] = digest.into();
        }
        let checks = if loaded.verified { "verified" } else { "not verified" };
        let stale = if loaded.stale { ", stale" } else { "" };
        let files: Vec<_> = loaded.routes.iter().map(|route| route.file.clone()).collect();
        let (what, backend, device) = (contents(&infos, &files), loaded.backend.to_string(), options.device);
        let how = match loaded.routes.iter().find_map(|route| route.gds_mode) {
            Some(GdsMode::Compat) => "cuFile in compat mode, not GPUDirect".into(),
            Some(GdsMode::Unknown) if loaded.backend == Backend::Gds => {
                "gds, or compat mode where cuFile chose it".into()
            }
            _ => backend.clone(),
        };
        text += &format!("loaded {what} to {device} in {:.2} s ({how}, {checks}{stale})\n", stats.seconds);
        text += advice_on_checks(&loaded.routes, arguments);
        text += &traffic(&stats);
        text += &bottleneck(&stats, device);
        let routes: Vec<_> = loaded.routes.iter().map(Route::to_json).collect();
        let json = json!({
            "backend": backend, "verified": loaded.verified, "stale": loaded.stale, "routes": routes, "tensors": tensors,
            "stats": stats,
        });
        Ok(Report { json, text })
    }

    pub fn prefetch(mut self, arguments: &Prefetch) -> Result<Report> {
        let wanted = list::wanted(arguments, self.common)?;
        if arguments.to.is_some() && wanted.len() > 1 {
            return Err(Error::argument("--to takes one model, since files of two would collide", "run once for each"));
        }
        if let Some(list) = arguments.list.as_ref().filter(|_| wanted.is_empty()) {
            let effect = if arguments.unpin_others { "every pin is taken off" } else { "nothing is fetched" };
            let message = format!("the list `{}` names no models, so {effect}", list.display());
            self.loader.context.reporter.warn("empty list", message);
            self.console.show_warnings();
        }
        // Each is held to the end, so that no folder is printed that a later one has evicted.
        let held = if arguments.unpin_others {
            self.replace_pinned(&wanted, arguments.options())?
        } else {
            let hold = |model: &Wanted| self.console.watch(self.loader.hold(model.source(), arguments.options()));
            wanted.iter().map(hold).collect::<Result<_>>()?
        };
        self.warn_if_closed(held.iter().map(HeldFolder::path));
        let (mut models, mut text) = (Vec::new(), String::new());
        for (model, folder) in wanted.iter().zip(&held) {
            name_left_out(folder.left_out(), TO_CHOOSE);
            models.push(describe_folder(model, folder));
            text += &format!("{}\n", folder.path().display());
        }
        Ok(Report { json: json!({"models": models, "stats": self.loader.stats()}), text })
    }

    pub fn inspect(mut self, source: &Path) -> Result<Report> {
        let model = self.console.watch(self.loader.open(self.common.source(source)))?;
        let infos: Vec<_> = model.tensors().cloned().collect();
        let files: Vec<_> = model.metadata().map(|(file, _)| file.to_owned()).collect();

        let rows: Vec<_> =
            infos.iter().map(|info| (printable(&info.name), format!("{:?}", info.shape), info)).collect();
        let names = rows.iter().map(|row| row.0.chars().count()).max().unwrap_or(0).min(120);
        let shapes = rows.iter().map(|row| row.1.len()).max().unwrap_or(0);
        let mut text = String::new();
        for (name, shape, info) in rows {
            text += &format!("{name:names$}  {:7}  {shape:shapes$}  {:>9}\n", info.dtype, size(info.size).to_string());
        }
        let mut metadata = Map::new();
        for (file, entries) in model.index_metadata().chain(model.metadata()) {
            if !entries.is_empty() {
                text += &format!("\n{}\n", printable(file));
            }
            for (key, value) in entries {
                text += &format!("  {} = {}\n", printable(key), brief(value));
            }
            metadata.insert(file.into(), entries.clone().into());
        }
        text += &format!("\n{}\n", contents(&infos, &files));
        let (tensors, stats) = (describe(&infos), self.loader.stats());
        let json = json!({
            "backend": null, "verified": false, "stale": model.is_stale(), "tensors": tensors, "metadata": metadata,
            "stats": stats,
        });
        Ok(Report { json, text })
    }

    pub fn convert(mut self, arguments: &Convert) -> Result<Report> {
        let compression = arguments.compress.then(Default::default);
        let mut options = ConvertOptions {
            format: arguments.format,
            compression,
            force: arguments.force,
            ..ConvertOptions::default()
        };
        options.set_shard_size(&arguments.shard_size)?;
        let work = self.loader.convert(self.common.source(&arguments.source), &arguments.folder, options);
        let (done, stats) = (self.console.watch(work)?, self.loader.stats());
        name_left_out(&done.left_out, "");
        let (tensors, shards) = (counted(done.tensors as u64, "tensor"), counted(done.shards.len() as u64, "shard"));
        let stored =
            if arguments.compress { format!(", compressed to {}", size(done.stored_bytes)) } else { String::new() };
        let (what, folder) = (format!("{tensors}, {}{stored}", size(done.bytes)), done.path.display());
        let text = format!("wrote {what}, as {shards} in {folder} in {:.2} s\n{}", stats.seconds, traffic(&stats));
        let mut json = serde_json::to_value(&done).unwrap_or_else(|_| json!({}));
        json["stats"] = json!(stats);
        Ok(Report { json, text })
    }
}

pub(super) const TO_CHOOSE: &str = "; see --all and --files";

/// Names the files that a folder lacks, if it lacks any.
pub(super) fn name_left_out(paths: &[String], advice: &str) {
    if !paths.is_empty() {
        say(&format!("mega: left out {}{advice}", printable(&some_of(paths))));
    }
}

pub(super) fn describe_folder(model: &Wanted, folder: &HeldFolder) -> Value {
    json!({"source": model.shown(), "path": folder.path().to_string_lossy(), "stale": folder.is_stale(), "left_out": folder.left_out()})
}

/// What would make a load verified.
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

fn digests(tensors: Vec<Tensor>) -> Result<Vec<String>> {
    let digest = |tensor: Tensor| {
        blocking(move || {
            let mut hash = Sha256::new();
            tensor.data.visit(|piece| hash.update(piece)).map(|()| hex::encode(hash.finalize()))
        })
    };
    block_on(Process::current()?.spawn(all(tensors.into_iter().map(digest).collect(), os::cores())))
}

/// A tokenizer's vocabulary would fill the screen.
fn brief(value: &Value) -> String {
    let text = printable(&value.to_string());
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}... (--json shows all)", &text[..end]),
        None => text,
    }
}

fn describe(infos: &[TensorInfo]) -> Map<String, Value> {
    infos.iter().map(|info| (info.name.clone(), json!({"dtype": info.dtype.name(), "shape": info.shape}))).collect()
}

fn contents(infos: &[TensorInfo], files: &[String]) -> String {
    let names = files.iter().map(|file| printable(file.rsplit('/').next().unwrap_or(file)));
    let from = if files.len() > 2 { format!("{} shards", files.len()) } else { some_of(names) };
    format!(
        "{}, {}, from {from}",
        counted(infos.len() as u64, "tensor"),
        size(infos.iter().map(|info| info.size).sum())
    )
}

fn bottleneck(stats: &Stats, device: Device) -> String {
    let Some(stage) = stats.limit else { return String::new() };
    let what = match stage {
        Stage::Network if stats.bytes_fetched < 1_000_000 => {
            return format!("limited by waiting for the store: {:.2} s\n", stats.network.busy_seconds);
        }
        Stage::Network => "the network",
        Stage::DiskReads => "reading from the disk or the page cache",
        Stage::DiskWrites => "writing to the cache",
        Stage::Hashing => "hashing",
        Stage::Copies if device == Device::Cpu => "copying into memory",
        Stage::Copies => "copying to the GPU",
    };
    let (busy, rate) = (stats.of(stage).busy_seconds, size(stats.of(stage).busy_bandwidth as u64));
    format!("limited by {what}: busy for {busy:.2} s, at {rate}/s\n")
}

fn traffic(stats: &Stats) -> String {
    if stats.requests == 0 && stats.bytes_from_cache == 0 {
        return String::new();
    }
    let retries = if stats.retries > 0 { format!(" ({} repeated)", stats.retries) } else { String::new() };
    let (fetched, cached) = (size(stats.bytes_fetched), size(stats.bytes_from_cache));
    format!("{fetched} fetched in {}{retries}, {cached} from the cache\n", counted(stats.requests, "request"))
}

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
