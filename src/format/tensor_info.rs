//! A tensor's name, dtype and shape, and the checks on them that all formats share.

use super::limits::{DIMENSIONS, TENSORS, check_rank};
use super::{Parsed, Stop};
use crate::{Dtype, Error, Result};

/// A tensor's size in bytes is below this, so that its size in bits cannot overflow either.
const MAX_SIZE: u64 = 1 << 61;

/// What a header says of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name, which is unique in its model.
    pub name: String,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The length of each dimension, outermost first. It is empty for a scalar.
    pub shape: Vec<u64>,
    /// The size in memory, in bytes.
    pub size: u64,
}

impl TensorInfo {
    /// Describes a tensor and works out its size. Fails if no tensor of that dtype can have that shape.
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: Vec<u64>) -> Result<Self> {
        let name = name.into();
        checked_info(name.clone(), dtype, shape)
            .map_err(|_| Error::argument(format!("tensor `{name}` has an impossible shape"), "check its shape"))
    }

    /// The dtype and the shape, such as `F16 [2, 3]`, for a message.
    pub(crate) fn describe(&self) -> String {
        format!("{} {:?}", self.dtype, self.shape)
    }
}

/// Checks what a file says of a tensor, and works out its size.
pub(super) fn checked_info(name: String, dtype: Dtype, shape: Vec<u64>) -> Parsed<TensorInfo> {
    check_rank(&name, shape.len())?;
    let (block_elements, block_bytes) = dtype.block();
    if dtype.is_quantised() && !shape.last().is_some_and(|row| row.is_multiple_of(block_elements)) {
        return Err(Stop::invalid(format_args!("the rows of tensor `{name}` are not whole blocks of {dtype}")));
    }
    // Zeros are left out of the product, because frameworks overflow on the other dimensions of an empty tensor too.
    let product = shape.iter().try_fold(block_bytes, |product, length| product.checked_mul(*length.max(&1)));
    let Some(product) = product.filter(|product| *product < MAX_SIZE) else {
        return Err(Stop::invalid(format_args!("tensor `{name}` has an impossible shape")));
    };
    let size = if shape.contains(&0) { 0 } else { product.div_ceil(block_elements) };
    Ok(TensorInfo { name, dtype, shape, size })
}

/// The dtype of `tensor` that safetensors and MEGA call `name`. Neither can hold a quantised one.
pub(super) fn dtype_named(tensor: &str, name: &str) -> Parsed<Dtype> {
    Dtype::from_name(name).filter(|dtype| !dtype.is_quantised()).ok_or_else(|| Stop::unknown_dtype(tensor, name))
}

/// For writers: fails if a file with these `tensors` would be past the limits that the parsers set.
pub(super) fn check_tensors<'a>(tensors: impl Iterator<Item = &'a TensorInfo>) -> Result<()> {
    let ranks: Vec<_> = tensors.map(|info| info.shape.len() as u64).collect();
    TENSORS.check_to_write(ranks.len() as u64)?;
    DIMENSIONS.check_to_write(ranks.iter().sum())
}
