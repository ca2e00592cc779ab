//! Saves tensors as one safetensors file, which appears whole and synced, or not at all.
//!
//! The file is written under a hidden name beside its target, and renamed once it has been synced. A process that is
//! killed leaves that draft behind, and a later save into the same folder removes it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::backend::device::{DeviceBackends, GdsAccess};
use crate::backend::write::Contents;
use crate::base::os;
use crate::base::runtime::stoppable;
use crate::context::Context;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::{Backend, Device, Error, ErrorKind, Result, Tensor, TensorInfo, format};

const DRAFT_PREFIX: &str = ".mega-save-";
/// A draft that nobody has locked is removed once it has not been written for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// Writes `tensors` and `metadata` to `path`. Returns the backend that wrote them.
pub(crate) async fn save(
    context: Arc<Context>,
    tensors: Arc<[Tensor]>,
    path: PathBuf,
    metadata: BTreeMap<String, String>,
) -> Result<Backend> {
    let gds = choose_gds(&context, &tensors).await?;
    stoppable(move |stop| write(&context, &tensors, &os::absolute(&path)?, &metadata, gds.as_deref(), stop)).await
}

/// The device through whose GPUDirect Storage driver to write, or `None` to write through host memory.
async fn choose_gds(context: &Arc<Context>, tensors: &[Tensor]) -> Result<Option<Arc<DeviceBackends>>> {
    let mut gpus: Vec<_> = tensors.iter().map(Tensor::device).filter(|device| *device != Device::Cpu).collect();
    gpus.dedup();
    match (context.options.backend, &gpus[..]) {
        (Backend::Gds, []) => Ok(Some(context.destination(Device::Cpu).await?)),
        (Backend::Gds, [gpu]) => Ok(Some(context.destination(*gpu).await?)),
        (Backend::Gds, _) => {
            Err(Error::new(ErrorKind::Unsupported, "gds saves from one GPU at a time", "use the nogds backend"))
        }
        (Backend::Auto, [gpu]) => {
            let destination = context.destination(*gpu).await?;
            Ok(destination.may_use_gds().then_some(destination))
        }
        _ => Ok(None),
    }
}

fn write(
    context: &Context,
    tensors: &[Tensor],
    path: &Path,
    metadata: &BTreeMap<String, String>,
    gds: Option<&DeviceBackends>,
    stop: &AtomicBool,
) -> Result<Backend> {
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|tensor| file_order(&tensor.info));
    let header = format::write_safetensors_header(tensors.iter().map(|tensor| &tensor.info), metadata)?;
    let header = Memory::Host(Buffer::copy_of(&header)?);
    let contents = Contents::new([&header].into_iter().chain(tensors.iter().map(|tensor| &tensor.data)));
    wait_for_gpus(&tensors)?;

    let label = path.display().to_string();
    let failed = |error| Error::io("write", &label, &error);
    let draft = Draft::beside(path).map_err(failed)?;
    // Returns nogds, having written nothing, where there is no GDS.
    let write_by_gds = |destination: &DeviceBackends| {
        let pool = match destination.gds_for(&draft.path) {
            GdsAccess::Ready(pool) => pool,
            GdsAccess::Absent(_) => return Ok(Backend::NoGds),
            GdsAccess::Failed(error) => return Err(error),
        };
        let direct = destination.reopen_for_gds(&draft.file, true)?;
        draft.file.set_len(contents.len).map_err(failed)?;
        contents.write_gds(&pool, direct, stop).map(|()| Backend::Gds)
    };

    let mut backend = Backend::NoGds;
    if let Some(destination) = gds {
        match write_by_gds(destination) {
            Ok(chosen) => backend = chosen,
            Err(error) if context.options.backend == Backend::Gds => {
                return Err(error.with_suffix(&format!(" (writing `{label}`)")));
            }
            Err(error) => context.reporter.warn("gds", format!("writing `{label}` by nogds, not gds: {error}")),
        }
    }
    if backend == Backend::NoGds {
        contents.write(&draft.file, &label, stop)?;
    }

    draft.file.set_len(contents.len).map_err(failed)?;
    draft.file.sync_all().map_err(failed)?;
    // Once stopped, the file may lack bytes, and nobody is waiting for the result.
    if !stop.load(Relaxed) {
        draft.publish(path).map_err(failed)?;
    }
    Ok(backend)
}

/// Sorts the tensors of a file. Wide elements come first, so that every tensor is aligned.
pub(super) fn file_order(info: &TensorInfo) -> (Reverse<u64>, &str) {
    (Reverse(info.dtype.alignment()), &info.name)
}

/// Waits for all work on the GPUs that hold `tensors`, since the caller's kernels may still be writing them.
pub(super) fn wait_for_gpus(tensors: &[&Tensor]) -> Result<()> {
    let mut waited_for = HashSet::new();
    for tensor in tensors {
        if let Memory::Gpu(memory) = &tensor.data
            && waited_for.insert(tensor.device())
        {
            memory.all().gpu().finish_all()?;
        }
    }
    Ok(())
}

/// A file under a hidden name, locked while it is being written, and removed on drop unless it has been published.
struct Draft {
    path: PathBuf,
    file: File,
}

impl Draft {
    /// Creates an empty draft in the folder of `target`, and removes the abandoned drafts there.
    fn beside(target: &Path) -> io::Result<Self> {
        let path = target.with_file_name(format!("{DRAFT_PREFIX}{}-{:016x}", std::process::id(), fastrand::u64(..)));
        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
        // Where locks do not work, drafts are never found to be abandoned.
        let _ = file.try_lock();
        let draft = Self { path, file };
        if let Ok(entries) = fs::read_dir(draft.folder()) {
            for entry in entries.flatten().filter(is_abandoned) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(draft)
    }

    /// Renames the draft to `target`, and syncs the folder so that the new name survives a crash.
    fn publish(&self, target: &Path) -> io::Result<()> {
        fs::rename(&self.path, target)?;
        File::open(self.folder())?.sync_all()
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Whether `entry` is the draft of a process that was killed.
fn is_abandoned(entry: &fs::DirEntry) -> bool {
    if !entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX) {
        return false;
    }
    let Ok(metadata) = entry.metadata() else { return false };
    let age = metadata.modified().ok().and_then(|time| time.elapsed().ok());
    let is_old = age.is_some_and(|age| age > ABANDONED_AFTER);
    metadata.is_file() && is_old && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
}
