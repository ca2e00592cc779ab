//! The types of a tensor's elements.
//!
//! Each type is stored in blocks: the fewest elements that fill whole bytes. For most types a block is one element.

use crate::{Error, Result};

/// Defines [`Dtype`] from a table. A row has the variant, its name, the elements and the bytes in a block, and its code
/// in GGUF files if it has one.
macro_rules! dtypes {
    ($($variant:ident $name:literal $elements:literal $bytes:literal $(ggml $code:literal)?,)*) => {
        /// The type of a tensor's elements. A tensor of one of ggml's quantised types holds its raw blocks.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Dtype {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Dtype {
            /// The name, as safetensors or ggml spells it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The number of elements in a block, and the number of bytes.
            pub(crate) fn block(self) -> (u64, u64) {
                match self { $(Self::$variant => ($elements, $bytes),)* }
            }

            pub(crate) fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }

            pub(crate) fn from_ggml(code: u32) -> Option<Self> {
                match code { $($($code => Some(Self::$variant),)?)* _ => None }
            }
        }
    };
}

dtypes! {
    Bool "BOOL" 1 1,
    U8 "U8" 1 1,
    I8 "I8" 1 1 ggml 24,
    U16 "U16" 1 2,
    I16 "I16" 1 2 ggml 25,
    U32 "U32" 1 4,
    I32 "I32" 1 4 ggml 26,
    U64 "U64" 1 8,
    I64 "I64" 1 8 ggml 27,
    F4 "F4" 2 1,
    F6E2M3 "F6_E2M3" 4 3,
    F6E3M2 "F6_E3M2" 4 3,
    F8E4M3 "F8_E4M3" 1 1,
    F8E4M3Fnuz "F8_E4M3FNUZ" 1 1,
    F8E5M2 "F8_E5M2" 1 1,
    F8E5M2Fnuz "F8_E5M2FNUZ" 1 1,
    F8E8M0 "F8_E8M0" 1 1,
    F16 "F16" 1 2 ggml 1,
    Bf16 "BF16" 1 2 ggml 30,
    F32 "F32" 1 4 ggml 0,
    F64 "F64" 1 8 ggml 28,
    C64 "C64" 1 8,
    Q1_0 "Q1_0" 128 18 ggml 41,
    Q2_0 "Q2_0" 64 18 ggml 42,
    Q4_0 "Q4_0" 32 18 ggml 2,
    Q4_1 "Q4_1" 32 20 ggml 3,
    Q5_0 "Q5_0" 32 22 ggml 6,
    Q5_1 "Q5_1" 32 24 ggml 7,
    Q8_0 "Q8_0" 32 34 ggml 8,
    // 40 bytes, as in the `gguf` package. ggml's own block has 36, but ggml never writes one to a file.
    Q8_1 "Q8_1" 32 40 ggml 9,
    Q2K "Q2_K" 256 84 ggml 10,
    Q3K "Q3_K" 256 110 ggml 11,
    Q4K "Q4_K" 256 144 ggml 12,
    Q5K "Q5_K" 256 176 ggml 13,
    Q6K "Q6_K" 256 210 ggml 14,
    Q8K "Q8_K" 256 292 ggml 15,
    Iq1S "IQ1_S" 256 50 ggml 19,
    Iq1M "IQ1_M" 256 56 ggml 29,
    Iq2Xxs "IQ2_XXS" 256 66 ggml 16,
    Iq2Xs "IQ2_XS" 256 74 ggml 17,
    Iq2S "IQ2_S" 256 82 ggml 22,
    Iq3Xxs "IQ3_XXS" 256 98 ggml 18,
    Iq3S "IQ3_S" 256 110 ggml 21,
    Iq4Nl "IQ4_NL" 32 18 ggml 20,
    Iq4Xs "IQ4_XS" 256 136 ggml 23,
    Tq1_0 "TQ1_0" 256 54 ggml 34,
    Tq2_0 "TQ2_0" 256 66 ggml 35,
    Mxfp4 "MXFP4" 32 17 ggml 39,
    Nvfp4 "NVFP4" 64 36 ggml 40,
}

impl Dtype {
    /// Whether it is one of ggml's block types, which only GGUF can hold.
    pub(crate) fn is_quantised(self) -> bool {
        self.block().0 >= 32
    }

    /// What the address of a tensor's first element must be a multiple of.
    pub(crate) fn alignment(self) -> u64 {
        let (elements, bytes) = self.block();
        if elements == 1 { bytes } else { 1 }
    }
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for Dtype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let unknown = || Error::argument(format!("the dtype cannot be `{name}`"), "spell it as safetensors does");
        Self::from_name(name).ok_or_else(unknown)
    }
}
