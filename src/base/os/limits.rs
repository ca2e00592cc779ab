//! How many cores, how much memory and how many open files this process may use.

use std::fs::{self, File};
use std::io;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The number of cores that this process may use. Finding it out reads several files, so the answer is kept.
pub(crate) fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, Into::into))
}

/// The machine's memory in bytes, or the lowest limit of this process's cgroups if that is less.
pub(crate) fn memory_limit() -> u64 {
    let machine = rustix::system::sysinfo();
    let physical = machine.totalram.saturating_mul(machine.mem_unit.into());
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(u64::MAX).min(physical)
}

/// The lowest memory limit of the cgroups in `groups` and of those above them. `groups` is the text of
/// `/proc/self/cgroup`, and `root` is where the cgroups are mounted.
fn cgroup_limit(root: &Path, groups: &str) -> Option<u64> {
    let mut files = Vec::new();
    // A line is `ID:CONTROLLERS:/PATH`. In version 2 of cgroups, it names no controllers.
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        for group in Path::new(group).ancestors() {
            if controllers.is_empty() {
                files.extend(["memory.max", "memory.high"].map(|name| root.join(group).join(name)));
            } else if controllers.split(',').any(|name| name == "memory") {
                files.push(root.join("memory").join(group).join("memory.limit_in_bytes"));
            }
        }
    }
    files.iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok()).min()
}

/// Raises the soft limit on open files by `count`, if that many would take more than half of it. Returns false if
/// even the hard limit is below `count`.
pub(crate) fn allow_open_files(count: usize) -> bool {
    let count = count as u64;
    let limit = getrlimit(Resource::Nofile);
    let mut soft = limit.current.unwrap_or(u64::MAX);
    if soft / 2 < count {
        soft = limit.maximum.unwrap_or(u64::MAX).min(soft + count);
        // If this fails, so will a later `open`, with a hint to raise the limit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(soft), ..limit });
    }
    soft >= count
}

/// Makes the kernel's table of descriptors large enough for `count`, by opening and closing one with that number.
///
/// Otherwise the table doubles whenever it is full. Each time, a process with threads waits for the kernel for some
/// 10 ms, in which no file or connection can be opened.
pub(crate) fn grow_descriptor_table(count: RawFd) -> io::Result<()> {
    rustix::io::fcntl_dupfd_cloexec(File::open("/")?, count)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_cgroup_limit_on_the_way_up_counts() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("pod/app")).unwrap();
        fs::write(root.path().join("pod/app/memory.max"), "max\n").unwrap();
        assert_eq!(cgroup_limit(root.path(), "0::/pod/app\n"), None);
        fs::write(root.path().join("pod/memory.max"), "1000\n").unwrap();
        fs::write(root.path().join("memory.max"), "5000\n").unwrap();
        assert_eq!(cgroup_limit(root.path(), "0::/pod/app\n"), Some(1000));
    }
}
