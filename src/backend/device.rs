//! The backends that can fill the memory of one device, with the drivers that they have started.
//!
//! A backend that the options name is checked at once, so that a load fails before it fetches anything. Under `auto`, a
//! driver is started for the first file that needs it. Opening cuFile is slow and cannot be undone, so `auto` first
//! rules out all that it can without.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::BLOCK_SIZE;
use mega_drivers::cuda::{self, Crc32c, DeviceMemory, Gpu};
use mega_drivers::cufile::{self, Gds, Storage};
use mega_drivers::mapping::Mapper;
use mega_drivers::usrbio::{self, Usrbio};

use super::choice::{allows_gds, preferred_backend};
use super::staged::{AnyDriver, DriverPool};
use super::{gpu_crc, nogds};
use crate::base::os;
use crate::base::runtime::locked;
use crate::memory::gpu;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::memory::upload::GpuUploader;
use crate::{Backend, Device, DirectIo, Error, ErrorKind, GdsMode, Options, Result};

/// Allocates tensors on one device, and provides the backends that read into them.
pub(crate) struct DeviceBackends {
    options: Options,
    /// The most bytes of staging memory that a driver may take.
    staging_limit: u64,
    /// How `nogds` and downloads get bytes to the GPU. `None` if the device is the host.
    pub uploader: Option<Arc<GpuUploader>>,
    mapper: Arc<DriverPool<Mapper>>,
    /// cuFile's driver, or why it could not be started. That is tried only once.
    gds: OnceLock<Result<Arc<DriverPool<Gds>>>>,
    /// Why `auto` does not use GDS in this process, if it does not.
    gds_absence: OnceLock<Option<Error>>,
    /// The kernel that computes CRCs on the GPU, or why it cannot be trusted. That is tried only once.
    crc_kernel: OnceLock<Result<Arc<Crc32c>>>,
    /// The 3FS drivers, by their mount points.
    usrbio: Mutex<HashMap<PathBuf, Arc<DriverPool<Usrbio>>>>,
    usrbio_mounts: OnceLock<Vec<PathBuf>>,
}

/// How a file is to be read.
pub(crate) enum BackendChoice {
    /// By this backend's driver, through this descriptor of the file, for this reason.
    Driver(Backend, Arc<dyn AnyDriver>, File, &'static str),
    /// By `nogds`, for this reason.
    NoGds(String),
    /// This backend should read it, but cannot because of this error.
    Unusable(Backend, Error),
}

/// Whether a file can go through cuFile.
pub(crate) enum GdsAccess {
    Ready(Arc<DriverPool<Gds>>),
    /// Under `auto`, the machine or the file's disk has no GDS to offer. That is usual, and not worth a warning.
    Absent(Error),
    /// cuFile has failed to start.
    Failed(Error),
}

fn no_gds(message: impl AsRef<str>, hint: &str) -> Error {
    Error::new(ErrorKind::Device, message, hint)
}

/// Fails if `auto` should not open cuFile in this process.
fn check_process_for_gds() -> Result<()> {
    cufile::check_hazards()?;
    cufile::check_direct_path()?;
    // A context takes some hundred MB on each GPU, until the process ends.
    if cuda::visible_gpus()? > 1 {
        let hint = "give each process one GPU by CUDA_VISIBLE_DEVICES, or ask for the backend gds";
        return Err(no_gds("cuFile would make a context on every visible GPU", hint));
    }
    cufile::describe()?;
    Ok(())
}

/// The storage that holds `path`. Fails if cuFile never reads that directly.
fn storage_for_gds(path: &Path) -> Result<Storage> {
    let mount = os::mount_of(path).ok_or_else(|| no_gds("the filesystem is unknown", "check that /proc is mounted"))?;
    Ok(Storage::of_mount(&mount.device, &mount.filesystem, &mount.options)?)
}

fn unsupported(message: &str, hint: &str) -> Error {
    Error::new(ErrorKind::Unsupported, message, hint)
}

impl DeviceBackends {
    /// Starts `device`, and checks that the backend that `options` name can work with it. `budget` is the loader's
    /// memory budget in bytes. It blocks, and can take long.
    pub fn new(options: &Options, budget: u64, device: Device) -> Result<Self> {
        let gpu = match device {
            Device::Cpu => None,
            Device::Cuda(ordinal) => Some(Gpu::get(ordinal)?),
        };
        let upload_depth = (options.tuning.bounce_size.min(budget / 4) / BLOCK_SIZE) as usize;
        let uploader = gpu.map(|gpu| Arc::new(GpuUploader::new(gpu, upload_depth, options.tuning.set_numa)));
        let staging_limit = budget / 2;
        let backends = Self {
            options: options.clone(),
            staging_limit,
            mapper: DriverPool::new(Mapper::new(gpu, staging_limit), uploader.clone()),
            uploader,
            gds: OnceLock::new(),
            gds_absence: OnceLock::new(),
            crc_kernel: OnceLock::new(),
            usrbio: Mutex::default(),
            usrbio_mounts: OnceLock::new(),
        };
        match options.backend {
            Backend::Gds => drop(backends.gds()?),
            Backend::ThreeFs => drop(usrbio::describe()?),
            Backend::DirectStorage => drop(backends.direct_storage()?),
            Backend::Unified if gpu.is_none() => {
                return Err(unsupported("the unified backend needs a GPU", "give a device such as cuda:0"));
            }
            _ => {}
        }
        Ok(backends)
    }

    /// The device, if it is a GPU.
    pub fn gpu(&self) -> Option<&'static Gpu> {
        self.uploader.as_ref().map(|uploader| uploader.gpu)
    }

    /// Memory on the device for tensors of these sizes.
    pub fn allocate(&self, sizes: &[u64]) -> Result<Vec<Memory>> {
        let Some(gpu) = self.gpu() else {
            return Ok(Buffer::allocate(sizes)?.into_iter().map(Memory::Host).collect());
        };
        let allocator =
            if self.options.backend == Backend::Unified { DeviceMemory::managed } else { DeviceMemory::allocate };
        gpu::allocate(sizes, self.staging_limit, |len| allocator(gpu, len))
    }

    /// Whether `auto` might choose a driver for some file.
    pub fn may_use_drivers(&self) -> bool {
        self.gpu().is_some() || !self.usrbio_mounts().is_empty()
    }

    /// Chooses the backend for `file`, which is complete on local disk at `path`, and starts its driver. It blocks, and
    /// can take long.
    ///
    /// Under `auto`, call it only for a file whose bytes need no check but by CRCs.
    pub fn choose(&self, file: &File, path: &Path, has_other_readers: impl FnOnce() -> bool) -> BackendChoice {
        let is_on_3fs = || self.usrbio_mount(path).is_some();
        let is_in_page_cache = || nogds::is_mostly_resident(file);
        let (backend, reason) =
            preferred_backend(&self.options, self.gpu().is_some(), is_on_3fs, is_in_page_cache, has_other_readers);
        let driver: Result<Arc<dyn AnyDriver>> = match backend {
            Backend::Gds => match self.gds_for(path) {
                GdsAccess::Ready(pool) => Ok(pool),
                GdsAccess::Absent(why) => return BackendChoice::NoGds(format!("no GDS here: {why}")),
                GdsAccess::Failed(error) => Err(error),
            },
            Backend::ThreeFs => self.usrbio(path),
            Backend::DirectStorage => self.direct_storage(),
            Backend::Mmap => Ok(self.mapper.clone()),
            Backend::Auto | Backend::NoGds | Backend::Unified => return BackendChoice::NoGds(reason.into()),
        };
        match driver.and_then(|driver| Ok((driver, self.descriptor_for(backend, file, path)?))) {
            Ok((driver, file)) => BackendChoice::Driver(backend, driver, file, reason),
            Err(error) => BackendChoice::Unusable(backend, error),
        }
    }

    /// A descriptor of `file` for the driver of `backend` to own.
    fn descriptor_for(&self, backend: Backend, file: &File, path: &Path) -> Result<File> {
        if backend == Backend::Gds {
            return self.reopen_for_gds(file, false);
        }
        file.try_clone().map_err(|error| Error::io("open", path.display(), &error))
    }

    /// The kernel that computes the CRCs of what the driver of `backend` reads. `None` if that stages its bytes on the
    /// host. The first call blocks while the kernel is tested.
    pub fn crc_kernel_for(&self, backend: Backend) -> Result<Option<Arc<Crc32c>>> {
        match (self.gpu(), backend) {
            (Some(gpu), Backend::Gds | Backend::DirectStorage) => {
                self.crc_kernel.get_or_init(|| gpu_crc::start(gpu).map(Arc::new)).clone().map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Whether `auto` should try cuFile at all.
    pub fn may_use_gds(&self) -> bool {
        self.gpu().is_some() && allows_gds(&self.options)
    }

    /// cuFile's driver, which is started on first use.
    pub fn gds(&self) -> Result<Arc<DriverPool<Gds>>> {
        let start = || {
            let gds = Gds::new(self.gpu(), self.options.gds, self.staging_limit)?;
            Ok(DriverPool::new(gds, self.uploader.clone()))
        };
        self.gds.get_or_init(start).clone()
    }

    /// cuFile's driver for the file at `path`. Unless the options name `gds`, it is absent where cuFile would do harm,
    /// or would make ordinary system calls.
    pub fn gds_for(&self, path: &Path) -> GdsAccess {
        if self.options.backend == Backend::Gds {
            return self.gds().map_or_else(GdsAccess::Failed, GdsAccess::Ready);
        }
        if let Some(why) = self.gds_absence.get_or_init(|| check_process_for_gds().err()) {
            return GdsAccess::Absent(why.clone());
        }
        let storage = match storage_for_gds(path) {
            Ok(storage) => storage,
            Err(why) => return GdsAccess::Absent(why),
        };
        let hint = "run `gdscheck -p`";
        match self.gds() {
            Ok(pool) if pool.driver.mode() == GdsMode::Compat => {
                GdsAccess::Absent(no_gds("cuFile is in compat mode, where it makes ordinary system calls", hint))
            }
            Ok(pool) if !pool.driver.goes_direct_on(storage) => {
                GdsAccess::Absent(no_gds("cuFile is not set up to read this kind of storage directly", hint))
            }
            Ok(pool) => GdsAccess::Ready(pool),
            Err(error) => GdsAccess::Failed(error),
        }
    }

    /// A second descriptor of `file`, for cuFile. It bypasses the page cache unless direct I/O is off.
    pub fn reopen_for_gds(&self, file: &File, write: bool) -> Result<File> {
        let reopened =
            if self.options.direct_io == DirectIo::Off { file.try_clone() } else { os::reopen_direct(file, write) };
        reopened.map_err(|error| {
            unsupported(&format!("direct I/O does not work: {error}"), "use the nogds backend").with_source(error)
        })
    }

    /// Why the GPU's driver refused to register a mapped file, if it did. The `mmap` backend then copies more slowly.
    pub fn refusal_to_register(&self) -> Option<String> {
        self.mapper.driver.refused.get().map(ToString::to_string)
    }

    #[cfg(windows)]
    fn direct_storage(&self) -> Result<Arc<dyn AnyDriver>> {
        let gpu = self.gpu().ok_or_else(|| unsupported("DirectStorage needs a GPU", "give a device such as cuda:0"))?;
        Ok(DriverPool::new(mega_drivers::dstorage::DirectStorage::new(gpu, self.staging_limit)?, self.uploader.clone()))
    }

    #[cfg(not(windows))]
    fn direct_storage(&self) -> Result<Arc<dyn AnyDriver>> {
        Err(unsupported("DirectStorage exists only on Windows", "use the gds or the nogds backend"))
    }

    /// The mount points of 3FS, according to the configuration and to the system's list of mounts.
    fn usrbio_mounts(&self) -> &[PathBuf] {
        self.usrbio_mounts.get_or_init(|| {
            let configured = self.options.tuning.usrbio_mount.iter().filter_map(|mount| mount.canonicalize().ok());
            configured.chain(os::mounts_of_type("fuse.hf3fs")).collect()
        })
    }

    /// The 3FS mount that `path` is on.
    fn usrbio_mount(&self, path: &Path) -> Option<&PathBuf> {
        self.usrbio_mounts().iter().find(|mount| path.canonicalize().is_ok_and(|path| path.starts_with(mount)))
    }

    /// The 3FS driver for the mount that `path` is on, which is started on first use.
    fn usrbio(&self, path: &Path) -> Result<Arc<dyn AnyDriver>> {
        let mount = match self.usrbio_mount(path) {
            Some(mount) => mount.clone(),
            None => usrbio::mount_of(path)?,
        };
        let mut pools = locked(&self.usrbio);
        if let Some(pool) = pools.get(&mount) {
            return Ok(pool.clone());
        }
        let driver = Usrbio::new(&mount, self.gpu(), self.options.tuning.usrbio, self.staging_limit)?;
        let pool = DriverPool::new(driver, self.uploader.clone());
        pools.insert(mount, pool.clone());
        Ok(pool)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_backend_that_cannot_serve_the_device_fails_at_once() {
        for backend in [Backend::Unified, Backend::DirectStorage] {
            let started = DeviceBackends::new(&Options { backend, ..Options::default() }, 8 << 20, Device::Cpu);
            assert_eq!(started.err().map(|error| error.kind()), Some(ErrorKind::Unsupported), "{backend}");
        }
    }
}
