//! Running a thread on the cores that are nearest to a device.
//!
//! Only the choice of cores changes, so the caller's memory policy still decides where pages go.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores of one NUMA node.
pub(crate) struct NumaNode {
    /// Each is below [`CpuSet::MAX_CPU`].
    cores: Vec<usize>,
}

/// Gives the thread its earlier cores back when it is dropped.
pub(crate) struct AffinityGuard {
    earlier: CpuSet,
}

impl NumaNode {
    /// The node of the PCI device at this address, if the system says which that is.
    pub fn of_device(pci_address: &str) -> Option<Self> {
        let list = std::fs::read_to_string(format!("/sys/bus/pci/devices/{pci_address}/local_cpulist")).ok()?;
        Some(Self { cores: parse_list(&list)? })
    }

    /// Confines this thread to those of its cores that are on the node. If none is, it changes nothing.
    pub fn confine_thread(&self) -> Option<AffinityGuard> {
        let earlier = sched_getaffinity(None).ok()?;
        let mut near = CpuSet::new();
        for &core in &self.cores {
            if earlier.is_set(core) {
                near.set(core);
            }
        }
        // The kernel refuses an empty set.
        sched_setaffinity(None, &near).ok()?;
        Some(AffinityGuard { earlier })
    }
}

impl Drop for AffinityGuard {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.earlier);
    }
}

/// Reads a list of cores such as `0-15,32-47`, leaving out those that a [`CpuSet`] cannot hold.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut cores = Vec::new();
    for part in text.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let first: usize = first.parse().ok()?;
        let last: usize = last.parse().ok()?;
        cores.extend(first..=last.min(CpuSet::MAX_CPU - 1));
    }
    Some(cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed() -> Vec<usize> {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        parse_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap()).unwrap()
    }

    #[test]
    fn a_thread_is_confined_within_its_own_cores_and_gets_them_back() {
        assert_eq!(parse_list("0-2,8\n"), Some(vec![0, 1, 2, 8]));
        let before = allowed();
        let foreign = (0..).find(|core| !before.contains(core)).unwrap();
        let guard = NumaNode { cores: vec![before[0], foreign] }.confine_thread();
        assert_eq!(allowed(), before[..1]);
        drop(guard);
        assert!(NumaNode { cores: vec![foreign] }.confine_thread().is_none());
        assert_eq!(allowed(), before);
    }
}
