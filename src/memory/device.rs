//! The names of the devices whose memory can hold a tensor.

use crate::{Error, Result};

/// Where a tensor's memory is. It parses from, and displays as, `cpu` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    #[default]
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
}

impl std::str::FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let device = match &*text.trim().to_ascii_lowercase() {
            "cpu" | "cpu:0" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            name => name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| Error::argument(format!("the device cannot be `{text}`"), "use cpu or cuda:N"))
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}
