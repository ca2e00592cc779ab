//! The backends that can fill the memory of one device, with the drivers that they have started.
//!
//! A backend that the options name is checked at once, so that a load fails before it fetches anything. Under `auto`, a
//! driver is started for the first file that needs it.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::BLOCK_SIZE;
use mega_drivers::cuda::{DeviceMemory, Gpu};
use mega_drivers::cufile::{self, Gds};
use mega_drivers::mapping::Mapper;
use mega_drivers::usrbio::{self, Usrbio};

use super::choice::{allows_gds, preferred_backend};
use super::nogds;
use super::staged::{AnyDriver, DriverPool};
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
    /// The 3FS drivers, by their mount points.
    usrbio: Mutex<HashMap<PathBuf, Arc<DriverPool<Usrbio>>>>,
    /// The mount points of 3FS, from the configuration and from the system.
    usrbio_mounts: OnceLock<Vec<PathBuf>>,
}

/// How a file is to be read.
pub(crate) enum BackendChoice {
    /// By this backend's driver, through this descriptor of the file, for this reason.
    Driver(Backend, Arc<dyn AnyDriver>, File, &'static str),
    /// By `nogds`, for this reason.
    NoGds(&'static str),
    /// This backend should read it, but cannot because of this error.
    Unusable(Backend, Error),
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

    /// Chooses the backend for `file`, which is complete on local disk at `path`, and starts its driver. It blocks, and
    /// can take long.
    ///
    /// Under `auto`, call it only for a file that has no checksums, since no backend but `nogds` could check them.
    pub fn choose(&self, file: &File, path: &Path) -> BackendChoice {
        let is_on_3fs = || self.usrbio_mount(path).is_some();
        let is_in_page_cache = || nogds::is_mostly_resident(file);
        let (backend, reason) = preferred_backend(&self.options, self.gpu().is_some(), is_on_3fs, is_in_page_cache);
        if backend == Backend::NoGds {
            return BackendChoice::NoGds(reason);
        }
        match self.driver_for(backend, file, path) {
            Ok((driver, file)) => BackendChoice::Driver(backend, driver, file, reason),
            Err(error) => BackendChoice::Unusable(backend, error),
        }
    }

    /// The driver of `backend`, and a descriptor of `file` for it to own.
    fn driver_for(&self, backend: Backend, file: &File, path: &Path) -> Result<(Arc<dyn AnyDriver>, File)> {
        let duplicate = || file.try_clone().map_err(|error| Error::io("open", path.display(), &error));
        Ok(match backend {
            Backend::Gds => (self.gds_for(path)?, self.reopen_for_gds(file, false)?),
            Backend::ThreeFs => (self.usrbio(path)?, duplicate()?),
            Backend::DirectStorage => (self.direct_storage()?, duplicate()?),
            Backend::Mmap => (self.mapper.clone(), duplicate()?),
            Backend::Auto | Backend::NoGds | Backend::Unified => unreachable!("{backend} has no driver"),
        })
    }

    /// Whether `auto` should try cuFile at all.
    pub fn may_use_gds(&self) -> bool {
        self.gpu().is_some() && allows_gds(&self.options)
    }

    /// cuFile's driver, which is started on first use.
    pub fn gds(&self) -> Result<Arc<DriverPool<Gds>>> {
        self.gds.get_or_init(|| self.start_gds()).clone()
    }

    /// Unless the options name `gds`, this fails where cuFile is known to be unsafe or would have no direct path.
    fn start_gds(&self) -> Result<Arc<DriverPool<Gds>>> {
        let is_asked_for = self.options.backend == Backend::Gds;
        if !is_asked_for {
            cufile::check_hazards()?;
            cufile::check_direct_path()?;
        }
        let gds = Gds::new(self.gpu(), self.options.gds, self.staging_limit)?;
        if !is_asked_for && gds.mode() == GdsMode::Compat {
            let message = "cuFile is in compat mode, where it makes ordinary system calls";
            return Err(Error::new(ErrorKind::Device, message, "run `mega doctor`"));
        }
        Ok(DriverPool::new(gds, self.uploader.clone()))
    }

    /// cuFile's driver for the file at `path`. Under `auto`, it fails if cuFile would silently use compat mode there.
    pub fn gds_for(&self, path: &Path) -> Result<Arc<DriverPool<Gds>>> {
        let pool = self.gds()?;
        let filesystem = os::filesystem_type(path);
        if self.options.backend == Backend::Auto && !pool.driver.goes_direct_on(&filesystem) {
            let message = format!("cuFile has no direct path for {filesystem} here");
            return Err(Error::new(ErrorKind::Device, message, "keep the files on ext4 or XFS on NVMe"));
        }
        Ok(pool)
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

    /// The 3FS mount that `path` is on, according to the configuration or to the system's list of mounts.
    fn usrbio_mount(&self, path: &Path) -> Option<&PathBuf> {
        let mounts = self.usrbio_mounts.get_or_init(|| {
            let configured = self.options.tuning.usrbio_mount.iter().filter_map(|mount| mount.canonicalize().ok());
            configured.chain(os::mounts_of_type("fuse.hf3fs")).collect()
        });
        mounts.iter().find(|mount| path.canonicalize().is_ok_and(|path| path.starts_with(mount)))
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
