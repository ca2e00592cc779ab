//! `mega doctor`: tries what a load would need, and says what to do about whatever fails.
//!
//! It reads no model. It changes nothing but one small file on the cache's filesystem, which it removes again.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mega_drivers::{cuda, cufile, usrbio};
use serde::Serialize;
use serde_json::json;

use super::output::{FAILURE, Output};
use crate::backend::device::{BackendChoice, DeviceBackends, GdsAccess};
use crate::backend::nogds::{SECTOR, read_exact};
use crate::backend::staged::{Failure, FileRead};
use crate::base::error::{printable, size};
use crate::base::os;
use crate::context::Context;
use crate::memory::host::Buffer;
use crate::memory::target::{Target, scatter};
use crate::memory::window::PendingMemory;
use crate::{Backend, Device, Error, ErrorKind, GdsMode, Options, Result, block_on};

/// With less free space than this, few models fit in the cache.
const LOW_FREE_SPACE: u64 = 10_000_000_000;
const SAMPLE_BYTES: [u8; SECTOR as usize] = [0x5a; _];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    /// It does not work, but loads work without it.
    Unavailable,
    /// It does not work, and every load needs it.
    Failed,
}

/// One line of the report.
#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    hint: Option<String>,
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    /// Adds a check with the given `result`, and returns whether it passed.
    fn add(&mut self, name: &'static str, on_error: Status, result: Result<String, impl Into<Error>>) -> bool {
        let (status, detail, hint) = match result.map_err(Into::into) {
            Ok(detail) => (Status::Ok, printable(&detail), None),
            Err(error) => (on_error, error.to_string(), Some(error.hint().to_owned())),
        };
        self.0.push(Check { name, status, detail, hint });
        status == Status::Ok
    }

    fn required(&mut self, name: &'static str, result: Result<String>) -> bool {
        self.add(name, Status::Failed, result)
    }

    fn optional(&mut self, name: &'static str, result: Result<String, impl Into<Error>>) -> bool {
        self.add(name, Status::Unavailable, result)
    }
}

/// Runs all checks. The exit status is a failure if something that every load needs does not work.
pub(super) fn doctor(options: Result<Options>) -> Result<Output> {
    let mut checks = Checks::default();
    let context = options.and_then(Context::new);
    checks.required(
        "settings",
        context.as_ref().map(|context| describe_settings(&context.options)).map_err(Clone::clone),
    );
    // If the settings are broken, the other checks go on with the defaults.
    let fallback = || Options { cache_dir: std::env::var_os("MEGA_CACHE_DIR").map(Into::into), ..Options::default() };
    let context = Arc::new(context.or_else(|_| Context::new(fallback()))?);

    let sample = check_cache(&mut checks, &context.options.resolved_cache_dir()?);
    check_credentials(&mut checks, &context)?;
    check_backends(&mut checks, &context, sample.as_ref());

    let mut text = String::new();
    for Check { name, status, detail, hint } in &checks.0 {
        let mark = match status {
            Status::Ok => "ok",
            Status::Unavailable => "--",
            Status::Failed => "FAILED",
        };
        text += &format!("{mark:7}{name:18}{detail}\n");
        if let Some(hint) = hint {
            text += &format!("{:25}hint: {hint}\n", "");
        }
    }
    let healthy = checks.0.iter().all(|check| check.status != Status::Failed);
    let json = json!({"healthy": healthy, "checks": checks.0});
    Ok(Output { json, text, status: if healthy { 0 } else { FAILURE } })
}

fn describe_settings(options: &Options) -> String {
    let file = options.tuning.file.as_ref().map_or("no configuration file".into(), |file| file.display().to_string());
    [file].into_iter().chain(options.tuning.warnings.clone()).collect::<Vec<_>>().join("; ")
}

/// A small file on the cache's filesystem, removed on drop.
struct SampleFile {
    path: PathBuf,
    file: File,
}

impl SampleFile {
    fn create(folder: &Path) -> std::io::Result<Self> {
        let path = folder.join(format!(".mega-doctor-{:016x}", fastrand::u64(..)));
        let file = File::options().read(true).write(true).create_new(true).open(&path)?;
        let sample = Self { path, file };
        os::write_at(&sample.file, &SAMPLE_BYTES, 0)?;
        Ok(sample)
    }
}

impl Drop for SampleFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Checks the cache's folder, or its nearest ancestor that exists. Returns a file there for the backends to read.
fn check_cache(checks: &mut Checks, cache: &Path) -> Option<SampleFile> {
    const MOVE: &str = "set MEGA_CACHE_DIR to a folder on a local disk that this user can read and write";
    let folder = cache.ancestors().find(|folder| folder.exists())?;
    let failed = |action| move |error| Error::io(action, folder.display(), &error).with_hint(MOVE);
    let filesystem =
        mega_cache::disk(folder).map(|disk| (os::filesystem_type(folder), disk.free)).map_err(failed("read"));
    let sample = SampleFile::create(folder).map_err(failed("write to"));
    let described = sample.as_ref().and(filesystem.as_ref()).map(|(kind, _)| format!("{}, on {kind}", cache.display()));
    checks.required("cache", described.map_err(Clone::clone));
    checks.required("read permission", check_readable(cache));
    if let Ok((_, free)) = filesystem {
        let hint = "free some space, or set MEGA_CACHE_DIR to a larger disk";
        let little = Error::new(ErrorKind::NoSpace, format!("only {} is free", size(free)), hint);
        checks.optional("free space", if free < LOW_FREE_SPACE { Err(little) } else { Ok(size(free).to_string()) });
    }
    let sample = sample.ok()?;
    let mut sector = Buffer::allocate(&[1 << 20]).ok()?.remove(0);
    let direct =
        os::reopen_direct(&sample.file, false).and_then(|file| read_exact(&file, &mut sector[..SAMPLE_BYTES.len()], 0));
    let hint = "loads go through the page cache, and GDS is off; ext4 and XFS on NVMe have direct I/O";
    checks.optional(
        "direct I/O",
        direct.map(|()| "works".into()).map_err(|e| failed("read directly from")(e).with_hint(hint)),
    );
    Some(sample)
}

/// Tries to open up to 10,000 of the cache's files, which another user may have created.
fn check_readable(cache: &Path) -> Result<String> {
    let mut pending = if cache.is_dir() { vec![cache.to_owned()] } else { Vec::new() };
    let mut files = 0;
    while files < 10_000
        && let Some(path) = pending.pop()
    {
        let tried = if path.is_dir() && !path.is_symlink() {
            fs::read_dir(&path).map(|items| pending.extend(items.flatten().map(|item| item.path())))
        } else if path.is_file() {
            File::open(&path).map(|_| files += 1)
        } else {
            Ok(())
        };
        if let Err(error) = tried
            && error.kind() != std::io::ErrorKind::NotFound
        {
            let hint = "give this user the cache, with chown or chmod, or join its group; \
                        users outside that can read only what is stored with MEGA_CACHE_PUBLIC=1";
            return Err(Error::io("read", path.display(), &error).with_hint(hint));
        }
    }
    Ok(format!("{files} cached files tried"))
}

fn check_credentials(checks: &mut Checks, context: &Arc<Context>) -> Result<()> {
    let client = context.client.clone();
    let access = block_on(context.spawn(async move { client.s3_access().await })?).map_err(Error::from);
    let described = access.and_then(|(source, endpoint)| {
        let hint = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE; a public bucket needs --anonymous";
        let none = || Error::new(ErrorKind::AccessDenied, format!("none are set up for {endpoint}"), hint);
        Ok(format!("from {}, for {endpoint}", source.ok_or_else(none)?))
    });
    checks.optional("S3 credentials", described);
    checks.required("hub credentials", Ok(context.client.hub_access().into()));
    Ok(())
}

fn check_backends(checks: &mut Checks, context: &Context, sample: Option<&SampleFile>) {
    let driver = cuda::describe().map(|(version, gpus)| format!("CUDA {version}; {}", gpus.join(", ")));
    let device = if checks.optional("NVIDIA driver", driver) { Device::Cuda(0) } else { Device::Cpu };
    if Path::new("/proc/driver/nvidia").exists() {
        let hint = "start the container with `--gpus all`, or add this user to the group that owns the file";
        let opened = File::open("/dev/nvidiactl").map_err(|e| Error::io("open", "/dev/nvidiactl", &e).with_hint(hint));
        checks.optional("GPU device files", opened.map(|_| "visible".into()));
    }
    checks.optional("cuFile", cufile::describe());
    let direct = cufile::check_hazards().and_then(|()| cufile::check_direct_path());
    checks.optional("GDS kernel side", direct.map(|()| "module, device files and /run/udev are in place".into()));

    let start = |backend| DeviceBackends::new(&Options { backend, ..context.options.clone() }, context.budget, device);
    for (name, backend) in [
        ("backend nogds", Backend::NoGds),
        ("backend mmap", Backend::Mmap),
        ("backend gds", Backend::Gds),
        ("backend unified", Backend::Unified),
        ("backend dstorage", Backend::DirectStorage),
    ] {
        let tried = start(backend).and_then(|destination| try_backend(&destination, backend, sample));
        checks.optional(name, tried.map(|how| format!("to {device}{how}")));
    }
    if let (Device::Cuda(_), Ok(auto)) = (device, start(Backend::Auto)) {
        checks.optional("CRCs on the GPU", auto.crc_kernel_for(Backend::Gds).map(|_| "agree with the CPU's".into()));
        if let Some(sample) = sample {
            checks.optional("GDS by default", check_default_gds(&auto, sample));
        }
    }
    checks.optional("backend 3fs", usrbio::describe().map(|library| format!("{library}, for files on a 3FS mount")));
}

/// Whether `auto` would read the cache by GDS.
fn check_default_gds(auto: &DeviceBackends, sample: &SampleFile) -> Result<String> {
    if !auto.may_use_gds() {
        return Err(Error::new(
            ErrorKind::Device,
            "the settings rule it out",
            "unset MEGA_DIRECT_IO and MEGA_GDS_COMPAT",
        ));
    }
    auto.crc_kernel_for(Backend::Gds)?;
    match auto.gds_for(&sample.path) {
        GdsAccess::Ready(_) => Ok("for cached files that are not in the page cache".into()),
        GdsAccess::Absent(error) | GdsAccess::Failed(error) => Err(error),
    }
}

/// Loads the sample to the device and reads it back. Returns a remark to append to the check's line, which may be
/// empty.
fn try_backend(destination: &DeviceBackends, backend: Backend, sample: Option<&SampleFile>) -> Result<&'static str> {
    let mut filling = PendingMemory::new(destination.allocate(&[SECTOR])?.remove(0));
    let mut targets = vec![Target { offset: 0, window: filling.window() }];
    let choice = sample.map(|sample| (destination.choose(&sample.file, &sample.path, || false), sample.path.clone()));
    match (choice, &destination.uploader) {
        (Some((BackendChoice::Unusable(_, error), _)), _) => return Err(error),
        (Some((BackendChoice::Driver(_, engine, file, _), path)), _) => {
            let order = FileRead { file, path, targets: std::mem::take(&mut targets), check: None };
            match engine.read(vec![order], &false.into(), &|_| {}).remove(0) {
                Ok(()) => {}
                Err(Failure::Driver(error)) => return Err(error.into()),
                Err(Failure::Check(error)) => return Err(error),
            }
        }
        (_, Some(uploader)) => uploader.send_piece(&mut None, &mut targets, 0, &SAMPLE_BYTES, true)?,
        (_, None) => scatter(&mut targets, 0, &SAMPLE_BYTES)?,
    }
    drop(targets);
    let mut is_right = true;
    filling.finish().visit(|bytes| is_right &= bytes == SAMPLE_BYTES)?;
    if !is_right {
        return Err(Error::new(ErrorKind::Device, "it gave wrong bytes", "use another backend"));
    }
    if backend != Backend::Gds {
        return Ok("");
    }
    match destination.gds()?.driver.mode() {
        GdsMode::Compat => {
            let message = "cuFile works only in compat mode, which is not GPUDirect, so `auto` takes nogds";
            Err(Error::new(ErrorKind::Device, message, "see the GPU and kernel checks above, and `gdscheck -p`"))
        }
        GdsMode::Unknown => Ok("; cuFile may use compat mode for some files, unless MEGA_GDS_COMPAT is off"),
        GdsMode::Direct => Ok(", direct"),
    }
}
