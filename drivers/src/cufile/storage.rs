//! Which filesystems and disks cuFile can read directly. Elsewhere it may use compatibility mode without saying so.

use std::fs;

use crate::error::{Error, Result};

// The bits of `CUfileDriverStatusFlags`. NVMe has three: for a local drive, for NVMe-oF, and for PCI peer-to-peer.
const NVME: u32 = 1 << 4 | 1 << 5 | 1 << 11;
const SCSI: u32 = 1 << 6;
const SCALEFLUX: u32 = 1 << 7;
const NVMESH: u32 = 1 << 8;

/// A kind of storage for which cuFile has a direct path, if its kernel driver is set up for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    /// The bits of the driver's status, any of which says that it is.
    pub(super) bits: u32,
}

impl Storage {
    /// The storage behind a mount, whose `device`, `filesystem` and `options` are as the mount table spells them. Fails
    /// if cuFile never reads it directly. This does not open cuFile's driver.
    pub fn of_mount(device: &str, filesystem: &str, options: &str) -> Result<Self> {
        let bits = match filesystem {
            "lustre" => 1 << 0,
            "wekafs" => 1 << 1,
            "nfs" | "nfs4" => 1 << 2,
            "gpfs" => 1 << 3,
            "beegfs" => 1 << 9,
            "scatefs" => 1 << 12,
            "virtiofs" => 1 << 13,
            // cuFile wants to see the option, although it is the default.
            "ext4" if !options.split(',').any(|option| option == "data=ordered") => {
                let message = "cuFile has no direct path for ext4 unless the mount table says data=ordered";
                return Err(Error::new(message, "mount the filesystem with `-o data=ordered`"));
            }
            "ext4" | "xfs" => block_device_bits(device).ok_or_else(|| no_direct_path(device))?,
            _ => return Err(no_direct_path(filesystem)),
        };
        Ok(Self { bits })
    }
}

fn no_direct_path(storage: &str) -> Error {
    Error::new(format!("cuFile has no direct path for {storage}"), "keep the files on ext4 or XFS, on NVMe or RAID 0")
}

fn block_device_bits(device: &str) -> Option<u32> {
    let name = device.strip_prefix("/dev/")?;
    if name.starts_with("md") {
        // A partition's folder lies in that of its array.
        let level = |path: &str| fs::read_to_string(format!("/sys/class/block/{name}/{path}"));
        let level = level("md/level").or_else(|_| level("../md/level")).ok()?;
        return (level.trim() == "raid0").then_some(NVME);
    }
    let kinds = [("nvmesh", NVMESH), ("nvme", NVME), ("sd", SCSI), ("sfd", SCALEFLUX)];
    kinds.into_iter().find(|(prefix, _)| name.starts_with(prefix)).map(|(_, bits)| bits)
}
