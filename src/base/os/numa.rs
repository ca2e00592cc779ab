//! Running near a device. Only the choice of cores changes, so the caller's memory policy still decides where pages go.

/// The cores of one NUMA node.
pub(crate) struct Node(Vec<usize>);

/// Gives the thread its earlier cores back when it is dropped.
pub(crate) struct Visit(libc::cpu_set_t);

impl Node {
    pub fn of_device(pci_address: &str) -> Option<Self> {
        parse_list(&std::fs::read_to_string(format!("/sys/bus/pci/devices/{pci_address}/local_cpulist")).ok()?)
            .map(Self)
    }

    /// Confines this thread to those of its cores that are on the node, unless none is.
    pub fn visit(&self) -> Option<Visit> {
        // SAFETY: a set is plain bits, each call is given its size, and `parse_list` has bounded the numbers.
        unsafe {
            let (mut before, mut near) = std::mem::zeroed();
            (libc::sched_getaffinity(0, size_of_val(&before), &mut before) == 0).then_some(())?;
            self.0
                .iter()
                .filter(|core| libc::CPU_ISSET(**core, &before))
                .for_each(|core| libc::CPU_SET(*core, &mut near));
            (libc::sched_setaffinity(0, size_of_val(&near), &near) == 0).then(|| Visit(before))
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // SAFETY: the call is given the set's size.
        unsafe { libc::sched_setaffinity(0, size_of_val(&self.0), &self.0) };
    }
}

/// Reads a list such as `0-15,32-47`.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(libc::CPU_SETSIZE as usize - 1))
    };
    Some(text.trim().split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed() -> Vec<usize> {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        parse_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap()).unwrap()
    }

    #[test]
    fn a_visit_stays_within_the_threads_own_cores_and_ends() {
        assert_eq!(parse_list("0-2,8\n"), Some(vec![0, 1, 2, 8]));
        let before = allowed();
        let foreign = (0..).find(|core| !before.contains(core)).unwrap();
        let visit = Node(vec![before[0], foreign]).visit();
        assert_eq!(allowed(), before[..1]);
        drop(visit);
        assert!(Node(vec![foreign]).visit().is_none());
        assert_eq!(allowed(), before);
    }
}
