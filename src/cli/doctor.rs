//! `mega doctor`: tries what a load would need, with no network.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mega_drivers::{cuda, cufile, usrbio};
use serde::Serialize;
use serde_json::json;

use super::commands::Report;
use crate::backend::destination::{Choice, Destination};
use crate::backend::nogds::{SECTOR, read_exact};
use crate::backend::staged::Order;
use crate::base::error::{printable, size};
use crate::base::os;
use crate::context::Context;
use crate::memory::host::Buffer;
use crate::memory::region::Filling;
use crate::memory::target::{Target, scatter};
use crate::{Backend, Device, Error, ErrorKind, GdsMode, Options, Result, block_on};

/// With less, few models fit.
const LITTLE_SPACE: u64 = 10_000_000_000;
const SAMPLE: [u8; SECTOR as usize] = [0x5a; _];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    /// Loads work without it.
    Unavailable,
    Failed,
}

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

/// Returns the report, and whether nothing that every load needs has failed.
pub(super) fn examine(options: Result<Options>) -> Result<(Report, bool)> {
    let mut checks = Checks::default();
    let context = options.and_then(Context::new);
    checks.required(
        "settings",
        context.as_ref().map(|context| describe_settings(&context.options)).map_err(Clone::clone),
    );
    let fallback = || Options { cache_dir: std::env::var_os("MEGA_CACHE_DIR").map(Into::into), ..Options::default() };
    let context = Arc::new(context.or_else(|_| Context::new(fallback()))?);

    let sample = examine_cache(&mut checks, &context.options.resolved_cache_dir()?);
    examine_credentials(&mut checks, &context)?;
    examine_backends(&mut checks, &context, sample.as_ref());

    let mut text = String::new();
    for Check { name, status, detail, hint } in &checks.0 {
        let mark = ["ok", "--", "FAILED"][*status as usize];
        text += &format!("{mark:7}{name:18}{detail}\n");
        hint.iter().for_each(|hint| text += &format!("{:25}hint: {hint}\n", ""));
    }
    let healthy = checks.0.iter().all(|check| check.status != Status::Failed);
    Ok((Report { json: json!({"healthy": healthy, "checks": checks.0}), text }, healthy))
}

fn describe_settings(options: &Options) -> String {
    let file = options.tuning.file.as_ref().map_or("no configuration file".into(), |file| file.display().to_string());
    [file].into_iter().chain(options.tuning.warnings.clone()).collect::<Vec<_>>().join("; ")
}

/// A small file on the cache's filesystem, removed on drop.
struct Sample {
    path: PathBuf,
    file: File,
}

impl Drop for Sample {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn examine_cache(checks: &mut Checks, cache: &Path) -> Option<Sample> {
    const MOVE: &str = "set MEGA_CACHE_DIR to a folder on a local disk that this user can read and write";
    let folder = cache.ancestors().find(|folder| folder.exists())?;
    let failed = |action| move |error| Error::io(action, folder.display(), &error).with_hint(MOVE);
    let filesystem =
        mega_cache::disk(folder).map(|disk| (os::filesystem_type(folder), disk.free)).map_err(failed("read"));
    let path = folder.join(format!(".mega-doctor-{:016x}", fastrand::u64(..)));
    let sample = File::options().read(true).write(true).create_new(true).open(&path).map(|file| Sample { path, file });
    let sample =
        sample.and_then(|sample| os::write_at(&sample.file, &SAMPLE, 0).map(|()| sample)).map_err(failed("write to"));
    let described = sample.as_ref().and(filesystem.as_ref()).map(|(kind, _)| format!("{}, on {kind}", cache.display()));
    checks.required("cache", described.map_err(Clone::clone));
    checks.required("read permission", check_readable(cache));
    if let Ok((_, free)) = filesystem {
        let hint = "free some space, or set MEGA_CACHE_DIR to a larger disk";
        let little = Error::new(ErrorKind::NoSpace, format!("only {} is free", size(free)), hint);
        checks.optional("free space", if free < LITTLE_SPACE { Err(little) } else { Ok(size(free).to_string()) });
    }
    let (sample, mut sector) = (sample.ok()?, Buffer::allocate(&[1 << 20]).ok()?.remove(0));
    let direct =
        os::reopen_direct(&sample.file, false).and_then(|file| read_exact(&file, &mut sector[..SAMPLE.len()], 0));
    let hint = "loads go through the page cache, and GDS is off; ext4 and XFS on NVMe have direct I/O";
    checks.optional(
        "direct I/O",
        direct.map(|()| "works".into()).map_err(|e| failed("read directly from")(e).with_hint(hint)),
    );
    Some(sample)
}

/// Tries the cache's own files, which another user may have made.
fn check_readable(cache: &Path) -> Result<String> {
    let (mut pending, mut files) = (Vec::from_iter(cache.is_dir().then(|| cache.to_owned())), 0);
    while let Some(path) = pending.pop().filter(|_| files < 10_000) {
        let tried = if path.is_dir() && !path.is_symlink() {
            fs::read_dir(&path).map(|items| pending.extend(items.flatten().map(|item| item.path())))
        } else if path.is_file() {
            File::open(&path).map(|_| files += 1)
        } else {
            Ok(())
        };
        if let Some(error) = tried.err().filter(|error| error.kind() != std::io::ErrorKind::NotFound) {
            let hint = "give this user the cache, with chown or chmod, or join its group; \
                        users outside that can read only what is stored with MEGA_CACHE_PUBLIC=1";
            return Err(Error::io("read", path.display(), &error).with_hint(hint));
        }
    }
    Ok(format!("{files} cached files tried"))
}

fn examine_credentials(checks: &mut Checks, context: &Arc<Context>) -> Result<()> {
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

fn examine_backends(checks: &mut Checks, context: &Context, sample: Option<&Sample>) {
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

    let start = |backend| Destination::new(&Options { backend, ..context.options.clone() }, context.budget, device);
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
    checks.optional("backend 3fs", usrbio::describe().map(|library| format!("{library}, for files on a 3FS mount")));
}

/// Takes the sample to the device and back, and says what else there is to know.
fn try_backend(destination: &Destination, backend: Backend, sample: Option<&Sample>) -> Result<&'static str> {
    let mut filling = Filling::new(destination.allocate(&[SECTOR])?.remove(0));
    let mut targets = vec![Target { offset: 0, window: filling.window() }];
    let choice = sample.map(|sample| (destination.choose(&sample.file, &sample.path), sample.path.clone()));
    match (choice, &destination.uplink) {
        (Some((Choice::Unusable(_, error), _)), _) => return Err(error),
        (Some((Choice::Driver(_, engine, file, _), path)), _) => {
            let order = Order { file, path, targets: std::mem::take(&mut targets) };
            engine.read(vec![order], &false.into(), &|_| {}).remove(0)?;
        }
        (_, Some(uplink)) => uplink.send_piece(&mut None, &mut targets, 0, &SAMPLE, true)?,
        (_, None) => scatter(&mut targets, 0, &SAMPLE)?,
    }
    drop(targets);
    let mut is_right = true;
    filling.finish().visit(|bytes| is_right &= bytes == SAMPLE)?;
    if !is_right {
        return Err(Error::new(ErrorKind::Device, "it gave wrong bytes", "use another backend"));
    }
    Ok(match (backend == Backend::Gds).then(|| destination.gds()).transpose()?.map(|gds| gds.driver.mode()) {
        Some(GdsMode::Compat) => {
            let message = "cuFile works only in compat mode, which is not GPUDirect, so `auto` takes nogds";
            return Err(Error::new(
                ErrorKind::Device,
                message,
                "see the GPU and kernel checks above, and `gdscheck -p`",
            ));
        }
        Some(GdsMode::Unknown) => "; cuFile may use compat mode for some files, unless MEGA_GDS_COMPAT is off",
        Some(GdsMode::Direct) => ", direct",
        None => "",
    })
}
