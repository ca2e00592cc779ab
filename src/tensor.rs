//! Tensors and their descriptions.

use crate::backends::memory::Buffer;
use crate::{Error, ErrorKind, Result};

macro_rules! dtypes {
    ($($variant:ident $name:literal $bits:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Dtype {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Dtype {
            /// The name, as safetensors spells it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub(crate) fn bits(self) -> u64 {
                match self { $(Self::$variant => $bits,)* }
            }

            pub(crate) fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

dtypes! {
    Bool "BOOL" 8,
    U8 "U8" 8,
    I8 "I8" 8,
    U16 "U16" 16,
    I16 "I16" 16,
    U32 "U32" 32,
    I32 "I32" 32,
    U64 "U64" 64,
    I64 "I64" 64,
    F4 "F4" 4,
    F6E2M3 "F6_E2M3" 6,
    F6E3M2 "F6_E3M2" 6,
    F8E4M3 "F8_E4M3" 8,
    F8E4M3Fnuz "F8_E4M3FNUZ" 8,
    F8E5M2 "F8_E5M2" 8,
    F8E5M2Fnuz "F8_E5M2FNUZ" 8,
    F8E8M0 "F8_E8M0" 8,
    F16 "F16" 16,
    Bf16 "BF16" 16,
    F32 "F32" 32,
    F64 "F64" 64,
    C64 "C64" 64,
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// A kind of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    #[default]
    Cpu,
}

impl std::str::FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_ascii_lowercase() {
            "cpu" | "cpu:0" => Ok(Self::Cpu),
            name if name.starts_with("cuda") => Err(Error::new(
                ErrorKind::Unsupported,
                "this build loads only into host memory",
                "use the device `cpu`",
            )),
            _ => Err(Error::argument(format!("the device cannot be `{text}`"), "use cpu")),
        }
    }
}

/// What a header says of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Unique in its model.
    pub name: String,
    /// The type of the elements.
    pub dtype: Dtype,
    /// Outermost first; empty for a scalar.
    pub shape: Vec<u64>,
    /// The size in memory, in bytes.
    pub size: u64,
}

/// A loaded tensor. It is the caller's: writable, aligned to its element type, and valid whatever happens to the
/// model or the cache.
#[derive(Debug)]
pub struct Tensor {
    pub(crate) info: TensorInfo,
    pub(crate) data: Buffer,
}

impl Tensor {
    /// Name, type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The elements, row-major and little-endian. `None` if they are not in host memory.
    pub fn bytes(&self) -> Option<&[u8]> {
        Some(&self.data)
    }

    /// The elements, for writing. `None` if they are not in host memory.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.data)
    }
}
