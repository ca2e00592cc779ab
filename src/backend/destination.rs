//! One device, the backends that can reach it, and the choice among them for each file.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::BLOCK_SIZE;
use mega_drivers::cuda::{DeviceMemory, Gpu};
use mega_drivers::cufile::{self, Gds};
use mega_drivers::mapping::Mapper;
use mega_drivers::usrbio::{self, Usrbio};

use super::nogds;
use super::staged::{Engine, Pool};
use crate::base::os;
use crate::base::runtime::locked;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::memory::slabs;
use crate::memory::upload::Uplink;
use crate::{Backend, Device, DirectIo, Error, ErrorKind, GdsCompat, GdsMode, Options, Result};

pub(crate) struct Destination {
    options: Options,
    /// The most bytes that a driver may stage in.
    staging: u64,
    /// `None` for the host.
    pub uplink: Option<Arc<Uplink>>,
    mapper: Arc<Pool<Mapper>>,
    gds: OnceLock<Result<Arc<Pool<Gds>>>>,
    /// By mount.
    usrbio: Mutex<HashMap<PathBuf, Arc<Pool<Usrbio>>>>,
    usrbio_mounts: OnceLock<Vec<PathBuf>>,
}

/// How a file is to be read.
pub(crate) enum Choice {
    /// By this engine, through this descriptor, for this reason.
    Driver(Backend, Arc<dyn Engine>, File, &'static str),
    NoGds(&'static str),
    /// This backend should be used, and cannot be.
    Unusable(Backend, Error),
}

pub(crate) const ASKED_FOR: &str = "asked for";

fn unsupported(message: &str, hint: &str) -> Error {
    Error::new(ErrorKind::Unsupported, message, hint)
}

impl Destination {
    /// Starts the drivers that `device` and a backend that is asked for by name need, or fails. Takes long.
    pub fn new(options: &Options, budget: u64, device: Device) -> Result<Self> {
        let gpu = if let Device::Cuda(ordinal) = device { Some(Gpu::get(ordinal)?) } else { None };
        let depth = (options.tuning.bounce_size.min(budget / 4) / BLOCK_SIZE) as usize;
        let (uplink, staging) = (gpu.map(|gpu| Arc::new(Uplink::new(gpu, depth, options.tuning.set_numa))), budget / 2);
        let mapper = Pool::new(Mapper::new(gpu, staging), uplink.clone());
        let (gds, usrbio, usrbio_mounts) = Default::default();
        let destination = Self { options: options.clone(), staging, uplink, mapper, gds, usrbio, usrbio_mounts };
        match options.backend {
            Backend::Gds => drop(destination.gds()?),
            Backend::ThreeFs => drop(usrbio::describe()?),
            Backend::DirectStorage => drop(destination.direct_storage()?),
            Backend::Unified if gpu.is_none() => {
                return Err(unsupported("the unified backend needs a GPU", "give a device such as cuda:0"));
            }
            _ => {}
        }
        Ok(destination)
    }

    pub fn gpu(&self) -> Option<&'static Gpu> {
        self.uplink.as_ref().map(|uplink| uplink.gpu)
    }

    /// Memory for tensors of these sizes.
    pub fn allocate(&self, sizes: &[u64]) -> Result<Vec<Memory>> {
        let Some(gpu) = self.gpu() else { return Ok(Buffer::allocate(sizes)?.into_iter().map(Memory::Host).collect()) };
        let allocate =
            if self.options.backend == Backend::Unified { DeviceMemory::managed } else { DeviceMemory::allocate };
        slabs::allocate(sizes, self.staging, |len| allocate(gpu, len))
    }

    pub fn gds(&self) -> Result<Arc<Pool<Gds>>> {
        let start = || {
            let is_asked_for = self.options.backend == Backend::Gds;
            if !is_asked_for {
                cufile::check_hazards().and_then(|()| cufile::check_direct_path())?;
            }
            let gds = Gds::new(self.gpu(), self.options.gds, self.staging)?;
            if !is_asked_for && gds.mode() == GdsMode::Compat {
                let message = "cuFile is in compat mode, where it makes ordinary system calls";
                return Err(Error::new(ErrorKind::Device, message, "run `mega doctor`"));
            }
            Ok(Pool::new(gds, self.uplink.clone()))
        };
        self.gds.get_or_init(start).clone()
    }

    /// Under `auto`, refuses a file for which cuFile would silently use compat mode.
    pub fn gds_for(&self, path: &Path) -> Result<Arc<Pool<Gds>>> {
        let (pool, filesystem) = (self.gds()?, os::filesystem_type(path));
        if self.options.backend == Backend::Auto && !pool.driver.goes_direct_on(&filesystem) {
            let message = format!("cuFile has no direct path for {filesystem} here");
            return Err(Error::new(ErrorKind::Device, message, "keep the files on ext4 or XFS on NVMe"));
        }
        Ok(pool)
    }

    /// Whether `auto` should try cuFile at all.
    pub fn may_use_gds(&self) -> bool {
        self.uplink.is_some() && self.options.direct_io != DirectIo::Off && self.options.gds.compat != GdsCompat::On
    }

    /// Why the mmap backend is copying from pages that are not registered, if it is.
    pub fn refusal_to_register(&self) -> Option<String> {
        self.mapper.driver.refused.get().map(ToString::to_string)
    }

    #[cfg(windows)]
    fn direct_storage(&self) -> Result<Arc<dyn Engine>> {
        let gpu = self.gpu().ok_or_else(|| unsupported("DirectStorage needs a GPU", "give a device such as cuda:0"))?;
        Ok(Pool::new(mega_drivers::dstorage::DirectStorage::new(gpu, self.staging)?, self.uplink.clone()))
    }

    #[cfg(not(windows))]
    fn direct_storage(&self) -> Result<Arc<dyn Engine>> {
        Err(unsupported("DirectStorage exists only on Windows", "use the gds or the nogds backend"))
    }

    /// The 3FS mount that `path` is on, by the configuration or the system's list of mounts.
    fn usrbio_mount(&self, path: &Path) -> Option<&PathBuf> {
        let configured = self.options.tuning.usrbio_mount.iter().filter_map(|mount| mount.canonicalize().ok());
        let mounts = self.usrbio_mounts.get_or_init(|| configured.chain(os::mounts_of_type("fuse.hf3fs")).collect());
        mounts.iter().find(|mount| path.canonicalize().is_ok_and(|path| path.starts_with(mount)))
    }

    fn usrbio(&self, path: &Path) -> Result<Arc<dyn Engine>> {
        let mount = self.usrbio_mount(path).cloned().map_or_else(|| usrbio::mount_of(path), Ok)?;
        let mut pools = locked(&self.usrbio);
        if let Some(pool) = pools.get(&mount) {
            return Ok(pool.clone());
        }
        let driver = Usrbio::new(&mount, self.gpu(), self.options.tuning.usrbio, self.staging)?;
        Ok(pools.entry(mount).or_insert(Pool::new(driver, self.uplink.clone())).clone())
    }

    /// A second descriptor of `file`, for cuFile.
    pub fn reopen_for_gds(&self, file: &File, write: bool) -> Result<File> {
        let reopened =
            if self.options.direct_io == DirectIo::Off { file.try_clone() } else { os::reopen_direct(file, write) };
        reopened.map_err(|error| unsupported(&format!("direct I/O does not work: {error}"), "use the nogds backend"))
    }

    /// Chooses for a file that is whole on local disk. Under `auto`, it must be one that has no checksums. Can take long.
    pub fn choose(&self, file: &File, path: &Path) -> Choice {
        let (backend, reason) = match self.options.backend {
            Backend::NoGds | Backend::Unified => return Choice::NoGds(ASKED_FOR),
            Backend::Auto if self.usrbio_mount(path).is_some() => (Backend::ThreeFs, "on a 3FS mount"),
            Backend::Auto if self.uplink.is_none() => return Choice::NoGds("the fastest way to host memory"),
            Backend::Auto if !self.may_use_gds() => return Choice::NoGds("the settings rule GDS out"),
            Backend::Auto if self.options.direct_io == DirectIo::Auto && nogds::is_mostly_resident(file) => {
                return Choice::NoGds("in the page cache");
            }
            Backend::Auto => (Backend::Gds, "not in the page cache"),
            asked_for => (asked_for, ASKED_FOR),
        };
        let copy = || file.try_clone().map_err(|error| Error::io("open", path.display(), &error));
        let prepare = || -> Result<(Arc<dyn Engine>, File)> {
            Ok(match backend {
                Backend::Gds => (self.gds_for(path)?, self.reopen_for_gds(file, false)?),
                Backend::ThreeFs => (self.usrbio(path)?, copy()?),
                Backend::DirectStorage => (self.direct_storage()?, copy()?),
                _ => (self.mapper.clone(), copy()?),
            })
        };
        match prepare() {
            Ok((engine, file)) => Choice::Driver(backend, engine, file, reason),
            Err(error) => Choice::Unusable(backend, error),
        }
    }
}
