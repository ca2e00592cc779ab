//! Tensors to a safetensors file, which appears whole or not at all.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::backend::destination::Destination;
use crate::backend::write::Contents;
use crate::base::os;
use crate::base::runtime::stoppable;
use crate::context::Context;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::{Backend, Device, Error, ErrorKind, Result, Tensor, format};

const DRAFT_PREFIX: &str = ".mega-save-";

pub(crate) async fn save(
    context: Arc<Context>,
    tensors: Arc<[Tensor]>,
    path: PathBuf,
    metadata: BTreeMap<String, String>,
) -> Result<Backend> {
    let mut devices: Vec<_> = tensors.iter().map(Tensor::device).filter(|device| *device != Device::Cpu).collect();
    devices.dedup();
    let is_asked_for = context.options.backend == Backend::Gds;
    let for_gds = match devices[..] {
        [] if is_asked_for => Some(context.destination(Device::Cpu).await?),
        [device] if is_asked_for || context.options.backend == Backend::Auto => {
            Some(context.destination(device).await?).filter(|destination| is_asked_for || destination.may_use_gds())
        }
        [_, _, ..] if is_asked_for => {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "gds saves from one GPU at a time",
                "use the nogds backend",
            ));
        }
        _ => None,
    };
    stoppable(move |stop| write(&context, &tensors, &os::absolute(&path)?, &metadata, for_gds.as_deref(), stop)).await
}

fn write(
    context: &Context,
    tensors: &[Tensor],
    path: &Path,
    metadata: &BTreeMap<String, String>,
    for_gds: Option<&Destination>,
    stop: &AtomicBool,
) -> Result<Backend> {
    // Wide elements first, so that every tensor is aligned in the file.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|tensor| (std::cmp::Reverse(tensor.info.dtype.alignment()), &tensor.info.name));
    let header = format::write_safetensors_header(tensors.iter().map(|tensor| &tensor.info), metadata)?;
    let header = Memory::Host(Buffer::copy_of(&header)?);
    let contents = Contents::new([&header].into_iter().chain(tensors.iter().map(|tensor| &tensor.data)));
    let mut waited_for = HashSet::new();
    for tensor in &tensors {
        if let Memory::Gpu(memory) = &tensor.data
            && waited_for.insert(tensor.device())
        {
            memory.all().gpu().finish_all()?;
        }
    }

    let label = path.display().to_string();
    let failed = |error| Error::io("write", &label, &error);
    let draft = Draft::beside(path).map_err(failed)?;
    let by_gds = for_gds.map(|destination| {
        let (pool, direct) = (destination.gds_for(&draft.path)?, destination.reopen_for_gds(&draft.file, true)?);
        draft.file.set_len(contents.len).map_err(failed)?;
        contents.write_gds(&pool, direct, stop)
    });
    let backend = match by_gds {
        Some(Ok(())) => Backend::Gds,
        Some(Err(error)) if context.options.backend == Backend::Gds => {
            return Err(error.and(&format!(" (writing `{label}`)")));
        }
        other => {
            if let Some(Err(error)) = other {
                context.reporter.warn("gds", format!("writing `{label}` by nogds, not gds: {error}"));
            }
            contents.write(&draft.file, &label, stop).map(|()| Backend::NoGds)?
        }
    };
    draft.file.set_len(contents.len).and_then(|()| draft.file.sync_all()).map_err(failed)?;
    // Once stopped, the file may lack bytes, and nobody is waiting for the result.
    if !stop.load(Relaxed) {
        fs::rename(&draft.path, path).and_then(|()| File::open(draft.folder())?.sync_all()).map_err(failed)?;
    }
    Ok(backend)
}

/// A file under a hidden name, locked while it is being written, and removed on drop unless it has been renamed.
struct Draft {
    path: PathBuf,
    file: File,
}

impl Draft {
    fn beside(target: &Path) -> std::io::Result<Self> {
        let path = target.with_file_name(format!("{DRAFT_PREFIX}{}-{:016x}", std::process::id(), fastrand::u64(..)));
        let draft = Self { file: File::options().read(true).write(true).create_new(true).open(&path)?, path };
        // Where locks do not work, drafts are never found to be abandoned.
        let _ = draft.file.try_lock();
        for item in fs::read_dir(draft.folder()).into_iter().flatten().flatten().filter(is_abandoned) {
            let _ = fs::remove_file(item.path());
        }
        Ok(draft)
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

/// Whether this is the draft of a process that was killed.
fn is_abandoned(item: &fs::DirEntry) -> bool {
    let age = || item.metadata().ok().filter(fs::Metadata::is_file)?.modified().ok()?.elapsed().ok();
    item.file_name().to_string_lossy().starts_with(DRAFT_PREFIX)
        && age() > Some(Duration::from_secs(3600))
        && File::open(item.path()).is_ok_and(|file| file.try_lock().is_ok())
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
