//! An open model: listing its tensors, and reading them into the caller's memory.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use mega_loader::{Mapping, Model, block_on};

use crate::arguments::{MegaSource, into_handle, items, required, source_of, text};
use crate::error::{MegaError, MegaErrorKind, Result, c_text, catching, free};
use crate::loader::MegaLoader;
use crate::memory::{Loan, device_of};

/// One version of a model. Every read gives bytes of this version, or fails. It is not evicted while it is open.
pub struct MegaModel {
    pub(crate) model: Model,
    /// It is made for the first view.
    pub(crate) mapping: Mutex<Option<Arc<Mapping>>>,
    version: CString,
    /// They point into `model` and `_texts`.
    tensors: Vec<MegaTensorInfo>,
    _texts: Vec<CString>,
}

/// What a model says of a tensor. Its elements are row-major and little-endian.
#[repr(C)]
pub struct MegaTensorInfo {
    pub name: *const c_char,
    /// As safetensors or ggml spells it, such as "BF16" or "Q4_K".
    pub dtype: *const c_char,
    /// The length of each of the `rank` dimensions, outermost first.
    pub shape: *const u64,
    pub rank: usize,
    /// In bytes.
    pub size: u64,
}

/// A tensor to read, and the memory for it.
#[repr(C)]
pub struct MegaRead {
    pub name: *const c_char,
    pub destination: *mut c_void,
    /// The bytes at `destination`, which must be exactly the tensor's.
    pub size: u64,
}

impl MegaModel {
    fn new(model: Model) -> Result<Self> {
        let mut names = Vec::new();
        let mut dtypes = HashMap::new();
        let mut tensors = Vec::new();
        for info in model.tensors() {
            let name = CString::new(&*info.name).map_err(|_| {
                let message = format!("the name of tensor {:?} has a zero in it, which C cannot hold", info.name);
                MegaError::new(MegaErrorKind::Unsupported, message, "rename the tensor")
            })?;
            let dtype = dtypes.entry(info.dtype).or_insert_with(|| c_text(info.dtype.name())).as_ptr();
            let (shape, rank) = (info.shape.as_ptr(), info.shape.len());
            tensors.push(MegaTensorInfo { name: name.as_ptr(), dtype, shape, rank, size: info.size });
            names.push(name);
        }
        names.extend(dtypes.into_values());
        Ok(Self { version: c_text(model.version()), model, mapping: Mutex::default(), tensors, _texts: names })
    }
}

/// Opens a model, and reads its headers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_model_open(
    loader: Option<&MegaLoader>,
    source: Option<&MegaSource>,
    model: Option<&mut MaybeUninit<*mut MegaModel>>,
) -> *mut MegaError {
    catching(|| {
        let (loader, model) = (required(loader, "loader")?, required(model, "model")?);
        // SAFETY: the caller gives text.
        let source = unsafe { source_of(source) }?;
        model.write(into_handle(MegaModel::new(block_on(loader.0.open(source))?)?));
        Ok(())
    })
}

/// The id of its version, which `MegaSource.revision` takes.
#[unsafe(no_mangle)]
pub extern "C" fn mega_model_version(model: &MegaModel) -> *const c_char {
    model.version.as_ptr()
}

/// Whether it is a cached version that the store has not confirmed as the latest.
#[unsafe(no_mangle)]
pub extern "C" fn mega_model_is_stale(model: &MegaModel) -> bool {
    model.model.is_stale()
}

#[unsafe(no_mangle)]
pub extern "C" fn mega_model_tensor_count(model: &MegaModel) -> usize {
    model.tensors.len()
}

/// An array of its tensors, in the order of their files.
#[unsafe(no_mangle)]
pub extern "C" fn mega_model_tensors(model: &MegaModel) -> *const MegaTensorInfo {
    model.tensors.as_ptr()
}

/// Carries out `count` `reads`, into memory on `device`. One call for many tensors is much faster than a call for each.
///
/// Earlier work on a GPU is waited for, and the tensors are complete when this returns. After a failure, the memory's
/// content is unspecified, but nothing writes to it any more. After `MEGA_ERROR_KIND_CHANGED` or `_CORRUPT`, open the
/// model again and read all of it again. `verified`, which may be NULL, is set to whether every byte was compared with
/// a checksum that the source publishes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_model_read(
    model: Option<&MegaModel>,
    reads: *const MegaRead,
    count: usize,
    device: i32,
    verified: Option<&mut MaybeUninit<bool>>,
) -> *mut MegaError {
    catching(|| {
        let (model, device) = (&required(model, "model")?.model, device_of(device)?);
        // It is declared before the tensors, so that it is dropped after them.
        let loan = Loan::new();
        let mut tensors = Vec::new();
        // SAFETY: the caller gives that many reads.
        for read in unsafe { items(reads, count, "reads") }? {
            // SAFETY: the caller gives text.
            let info = model.tensor(unsafe { text(read.name, "name") }?)?;
            if read.size != info.size {
                let message =
                    format!("tensor {:?} has {} bytes, and its destination {}", info.name, info.size, read.size);
                return Err(MegaError::argument(message));
            }
            // SAFETY: the caller gives that many bytes for the time of this call.
            tensors.push(unsafe { loan.tensor(info.clone(), device, read.destination) }?);
        }
        let loaded = block_on(model.read_into(tensors))?;
        if let Some(verified) = verified {
            verified.write(loaded.verified);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_model_free(model: *mut MegaModel) {
    // SAFETY: the caller gives up a handle of ours.
    unsafe { free(model) }
}
