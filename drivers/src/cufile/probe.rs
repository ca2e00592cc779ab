//! Opening cuFile's driver, which on some systems spins forever or closes standard input.
//!
//! The known causes are looked for first. For the unknown, it is opened on a thread of its own with a deadline, and
//! descriptors 0 to 2 are put back afterwards. It is opened once and never closed, since closing can crash at exit.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use super::ffi::{Functions, Properties, failure};
use super::{Compat, Mode};
use crate::cuda::Gpu;
use crate::{Error, Result, locked};

const DEADLINE: Duration = Duration::from_secs(15);
const DRIVER_ALREADY_OPEN: i32 = 5026;
const ALLOW_COMPAT_MODE: i32 = 1;
const FORCE_COMPAT_MODE: i32 = 2;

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

/// Which libcufile would be used. This does not open its driver.
pub fn describe() -> Result<String> {
    let (functions, mut version) = (functions()?, 0);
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

/// cuFile's own configuration, which it reads for itself too.
fn configuration() -> Result<String> {
    match std::env::var_os("CUFILE_ENV_PATH_JSON").filter(|path| !path.is_empty()) {
        None => Ok(fs::read_to_string("/etc/cufile.json").unwrap_or_default()),
        Some(path) => fs::read(&path).map(|bytes| String::from_utf8_lossy(&bytes).into()).map_err(|error| {
            Error::new(format!("cannot read `{}`: {error}", path.display()), "check CUFILE_ENV_PATH_JSON")
        }),
    }
}

/// Fails where opening the driver is known to do harm.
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

/// Fails where it is plain, without the cost of opening the driver, that no read could go direct.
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

/// The first call that succeeds decides `compat` for the process. After one that hung, no other is tried.
pub(super) fn open(gpu: Option<&'static Gpu>, compat: Compat) -> Result<Opened> {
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

/// `None` if it gave no answer in time.
fn open_guarded(gpu: Option<&'static Gpu>, compat: Compat) -> Result<Option<Opened>> {
    check_hazards()?;
    let (functions, _streams) = (functions()?, StandardStreams::save());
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

/// Copies of descriptors 0 to 2, which take the places of those that were closed when this is dropped.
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
            if let Some(saved) = saved {
                // Not `dup2`: another thread may have been given the number meanwhile, and would lose its file.
                // SAFETY: the call takes no pointers, and the new descriptor is ours alone.
                unsafe {
                    let copy = libc::fcntl(saved.as_raw_fd(), libc::F_DUPFD, number);
                    if copy > number {
                        libc::close(copy);
                    }
                }
            }
        }
    }
}
