//! Opening cuFile's driver, which on some systems spins forever or closes standard input.
//!
//! The known causes are checked first. In case of unknown ones, it is opened on a thread of its own with a deadline,
//! and descriptors 0 to 2 are put back afterwards. It is opened once and never closed, since closing can crash at exit.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use rustix::io::FdFlags;

use super::ffi::{Functions, Properties, failure};
use super::settings::{Compat, Mode};
use crate::cuda::Gpu;
use crate::error::{Error, Result};
use crate::util::locked;

const DEADLINE: Duration = Duration::from_secs(15);
const DRIVER_ALREADY_OPEN: i32 = 5026;
const ALLOW_COMPAT_MODE: i32 = 1;
const FORCE_COMPAT_MODE: i32 = 2;

/// cuFile's driver, open, and what it has said about itself.
#[derive(Clone, Copy)]
pub(super) struct Opened {
    pub functions: &'static Functions,
    pub mode: Mode,
    /// A bit for each kind of storage that can go direct.
    pub storage: u32,
    pub max_batch: usize,
}

fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Result<Functions>> = OnceLock::new();
    FUNCTIONS.get_or_init(Functions::load).as_ref().map_err(Clone::clone)
}

/// Describes the libcufile that would be used. This does not open its driver.
pub fn describe() -> Result<String> {
    let functions = functions()?;
    let mut version = 0;
    // SAFETY: `version` outlives the call.
    let told = functions.version.clone().and_then(|tell| unsafe { tell(&mut version) }.doing("tell its version"));
    let release = told.map_or(String::new(), |()| format!(" {}.{}", version / 1000, version % 1000 / 10));
    Ok(format!("cuFile{release} from {}", functions.path.display()))
}

fn has_kernel_module() -> Result<bool> {
    let modules = fs::read_to_string("/proc/modules").map_err(|_| {
        Error::new("/proc/modules cannot be read, and cuFile hangs without it", "use the nogds backend on this kernel")
    })?;
    Ok(modules.lines().any(|line| line.starts_with("nvidia_fs ")))
}

/// The text of the configuration file that cuFile will read.
fn configuration() -> Result<String> {
    match std::env::var_os("CUFILE_ENV_PATH_JSON").filter(|path| !path.is_empty()) {
        None => Ok(fs::read_to_string("/etc/cufile.json").unwrap_or_default()),
        Some(path) => fs::read(&path).map(|bytes| String::from_utf8_lossy(&bytes).into()).map_err(|error| {
            Error::new(format!("cannot read `{}`: {error}", path.display()), "check CUFILE_ENV_PATH_JSON")
        }),
    }
}

/// Fails on a system where opening cuFile's driver is known to do harm.
pub fn check_hazards() -> Result<()> {
    if fs::read_to_string("/proc/sys/kernel/osrelease").is_ok_and(|name| name.to_lowercase().contains("microsoft")) {
        return Err(Error::new("cuFile does not work under WSL", "use the nogds backend"));
    }
    if has_kernel_module()?
        && let Err(error) = File::open("/dev/nvidia-fs0")
    {
        let message = format!("the nvidia-fs module is loaded, but /dev/nvidia-fs0 cannot be opened ({error})");
        return Err(Error::new(message, "give the container the devices /dev/nvidia-fs*, or set NVIDIA_GDS=enabled"));
    }
    configuration().map(drop)
}

/// Fails if it is clear that no read could be direct. It does not open cuFile's driver, which is slow.
pub fn check_direct_path() -> Result<()> {
    let is_on = |line: &str| line.trim_start().starts_with("\"use_pci_p2pdma\"") && line.contains("true");
    let wants_p2p = configuration()?.split(['\n', '{', ',']).any(is_on)
        || std::env::var("CUFILE_USE_PCIP2PDMA").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    if !has_kernel_module()? && !wants_p2p {
        let hint = "install nvidia-fs and run `modprobe nvidia_fs`, or set use_pci_p2pdma in cufile.json";
        return Err(Error::new("the nvidia-fs kernel module is not loaded", hint));
    }
    let hint = "mount /run/udev into the container, read-only";
    File::open("/run/udev")
        .map(drop)
        .map_err(|_| Error::new("/run/udev is missing, so cuFile cannot identify disks", hint))
}

/// Opens the driver, unless it is open. The first call that succeeds decides `compat` for the whole process. After a
/// call that hung, no other is tried.
pub(super) fn open(gpu: Option<&'static Gpu>, compat: Compat) -> Result<Opened> {
    // This holds the id of the process that has opened it, and the outcome.
    static OPENED: Mutex<Option<(u32, Result<Opened>)>> = Mutex::new(None);
    let mut opened = locked(&OPENED);
    let (process, outcome) = match &*opened {
        Some(earlier) => earlier,
        None => {
            let hung = || failure("start", format_args!("no answer for {DEADLINE:?}"));
            opened.insert((std::process::id(), open_guarded(gpu, compat)?.ok_or_else(hung)))
        }
    };
    if *process != std::process::id() {
        return Err(Error::new("cuFile cannot be used after a fork", "start child processes with `spawn`"));
    }
    outcome.clone()
}

/// Opens the driver on a thread of its own. `None` if that has not finished by the deadline.
fn open_guarded(gpu: Option<&'static Gpu>, compat: Compat) -> Result<Option<Opened>> {
    check_hazards()?;
    let functions = functions()?;
    let _streams = StandardStreams::save();
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().name("mega-cufile".into());
    let spawned = thread.spawn(move || sender.send(open_unguarded(functions, gpu, compat)));
    spawned.map_err(|error| failure("start", error))?;
    receiver.recv_timeout(DEADLINE).ok().transpose()
}

fn open_unguarded(functions: &'static Functions, gpu: Option<&'static Gpu>, compat: Compat) -> Result<Opened> {
    let _current = gpu.map(Gpu::enter).transpose()?;
    let mut properties = Properties::default();
    // SAFETY: the only pointer is to `properties`, which is larger than cuFile's structure.
    unsafe {
        match (compat, functions.set_switch.clone()) {
            (Compat::On, set_switch) => set_switch?(FORCE_COMPAT_MODE, true).doing("force compat mode")?,
            // If this has no effect, the mode below shows it.
            (Compat::Off, Ok(set_switch)) => drop(set_switch(ALLOW_COMPAT_MODE, false)),
            _ => {}
        }
        let status = (functions.open)();
        if status.code != DRIVER_ALREADY_OPEN {
            status.doing("start")?;
        }
        (functions.properties)(&mut properties).doing("tell its properties")?;
    }
    let is_forced = std::env::var("CUFILE_FORCE_COMPAT_MODE").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    let mode = if compat == Compat::On || is_forced || properties.status == 0 {
        Mode::Compat
    } else if properties.control & 1 << ALLOW_COMPAT_MODE != 0 {
        Mode::Unknown
    } else {
        Mode::Direct
    };
    Ok(Opened {
        functions,
        mode,
        storage: properties.status,
        max_batch: if properties.max_batch == 0 { 128 } else { properties.max_batch as usize },
    })
}

/// Copies of descriptors 0 to 2. When this is dropped, each of those that has been closed meanwhile is put back.
struct StandardStreams([Option<OwnedFd>; 3]);

impl StandardStreams {
    fn save() -> Self {
        // SAFETY: if a descriptor is not open, the call fails and nothing else is done with it.
        Self([0, 1, 2].map(|number| unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()))
    }
}

impl Drop for StandardStreams {
    fn drop(&mut self) {
        for (number, saved) in (0..).zip(&self.0) {
            // This takes the lowest free number from `number` on. `dup2` would be wrong: another thread may have been
            // given the number meanwhile, and would lose its file.
            if let Some(saved) = saved
                && let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(saved, number)
                && copy.as_raw_fd() == number
            {
                let _ = rustix::io::fcntl_setfd(&copy, FdFlags::empty());
                let _ = copy.into_raw_fd();
            }
        }
    }
}
