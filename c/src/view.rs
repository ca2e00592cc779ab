//! Views of tensors where they lie in their files.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, PoisonError};

use mega_loader::{Device, DeviceView, Mapping, Model, block_on};

use crate::arguments::{into_handle, required, text};
use crate::error::{MegaError, Result, catching, free};
use crate::memory::device_of;
use crate::model::MegaModel;

/// A tensor's bytes, to be read in place. It keeps its model from eviction.
pub struct MegaView {
    data: *const c_void,
    size: u64,
    _on_device: Option<DeviceView>,
    _mapping: Arc<Mapping>,
    _model: Model,
}

fn mapping_of(model: &MegaModel) -> Result<Arc<Mapping>> {
    let mut known = model.mapping.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(mapping) = &*known {
        return Ok(mapping.clone());
    }
    let mut mapping = block_on(model.model.map())?;
    // SAFETY: `mega_model_view` asks its caller not to change a local model.
    unsafe { mapping.assume_unchanging() };
    Ok(known.insert(Arc::new(mapping)).clone())
}

/// Gives a read-only view of the tensor `name`, for the host or for kernels on a GPU. It is aligned only as it is in
/// its file.
///
/// The first view of a model brings all its weights onto local disk, and checks them. The files of a model that is read
/// from a local path must not be written to while a view lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_model_view(
    model: Option<&MegaModel>,
    name: *const c_char,
    device: i32,
    view: Option<&mut MaybeUninit<*mut MegaView>>,
) -> *mut MegaError {
    catching(|| {
        let (model, device, view) = (required(model, "model")?, device_of(device)?, required(view, "view")?);
        // SAFETY: the caller gives text.
        let info = model.model.tensor(unsafe { text(name, "name") }?)?;
        let mapping = mapping_of(model)?;
        let location = mapping.locate(&info.name)?;
        let (data, on_device) = if device == Device::Cpu {
            (mapping.host(location)?.as_ptr().cast(), None)
        } else {
            let on_device = mapping.device(location, device)?;
            (std::ptr::with_exposed_provenance(on_device.addresses().start as usize), Some(on_device))
        };
        let size = info.size;
        view.write(into_handle(MegaView {
            data,
            size,
            _on_device: on_device,
            _mapping: mapping,
            _model: model.model.clone(),
        }));
        Ok(())
    })
}

/// The address of its bytes, on its device.
#[unsafe(no_mangle)]
pub extern "C" fn mega_view_data(view: &MegaView) -> *const c_void {
    view.data
}

#[unsafe(no_mangle)]
pub extern "C" fn mega_view_size(view: &MegaView) -> u64 {
    view.size
}

/// Releases a view. For one on a GPU, it first waits for all work there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_view_free(view: *mut MegaView) {
    // SAFETY: the caller gives up a handle of ours.
    unsafe { free(view) }
}
