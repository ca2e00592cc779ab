//! Microsoft's DirectStorage, which reads spans into a Direct3D 12 buffer that CUDA has imported.
//!
//! This module is type-checked for Windows, but has never been run.
#![allow(unsafe_code)]

use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};
use direct_storage::{
    self as ds, IDStorageFactory, IDStorageFile, IDStorageQueue, IDStorageStatusArray, readonly_copy,
};
use windows::Win32::Foundation::{CloseHandle, GENERIC_ALL, LUID};
use windows::Win32::Graphics::Direct3D::D3D_FEATURE_LEVEL_12_0;
use windows::Win32::Graphics::Direct3D12 as d3d;
use windows::Win32::Graphics::Dxgi::{Common::DXGI_SAMPLE_DESC, CreateDXGIFactory1, IDXGIAdapter, IDXGIFactory4};
use windows::core::{HSTRING, PCSTR, PCWSTR};

use crate::cuda::{DeviceMemory, Gpu};
use crate::driver::{Driver, QUEUE_DEADLINE, SpanSink, Staged, StagingLayout};
use crate::error::{Error, Result};
use crate::util::length;

/// The size of a span. No request may exceed DirectStorage's own staging buffer of 32 MiB.
const SPAN: u64 = 16 << 20;

fn failed(action: &'static str) -> impl Fn(windows::core::Error) -> Error {
    move |error| Error::new(format!("DirectStorage cannot {action}: {error}"), "use the nogds backend")
}

/// Loads the two DLLs for good. The bindings would panic if they did not find them.
fn load_libraries() -> Result<()> {
    let folder = std::env::var_os("MEGATENSORS_DSTORAGE_DLL_DIR").map(PathBuf::from).unwrap_or_default();
    for name in ["dstoragecore.dll", "dstorage.dll"] {
        // SAFETY: this runs the initialisers of Microsoft's library, which is what using it means.
        std::mem::forget(unsafe { libloading::Library::new(folder.join(name)) }.map_err(|error| {
            let hint =
                "get the DirectStorage DLLs from Microsoft, and name their folder in MEGATENSORS_DSTORAGE_DLL_DIR";
            Error::new(format!("cannot load {name}: {error}"), hint)
        })?);
    }
    Ok(())
}

/// An object of Direct3D 12 or DirectStorage, which may be used from any thread.
pub struct FreeThreaded<T>(T);

// SAFETY: Direct3D 12 and DirectStorage make their objects free-threaded.
unsafe impl<T> Send for FreeThreaded<T> {}
// SAFETY: Direct3D 12 and DirectStorage make their objects free-threaded.
unsafe impl<T> Sync for FreeThreaded<T> {}

/// DirectStorage, set up for one GPU.
pub struct DirectStorage {
    gpu: &'static Gpu,
    device: FreeThreaded<d3d::ID3D12Device>,
    factory: FreeThreaded<IDStorageFactory>,
    layout: StagingLayout,
}

/// A queue, and the buffer that it reads into.
pub struct DirectStorageLane {
    queue: FreeThreaded<IDStorageQueue>,
    status: FreeThreaded<IDStorageStatusArray>,
    // Dropped before the resource that it is a view of.
    memory: DeviceMemory,
    resource: FreeThreaded<d3d::ID3D12Resource>,
}

/// CUDA's reference to a Direct3D buffer, which is released when this is dropped.
struct Imported {
    gpu: &'static Gpu,
    external: FreeThreaded<sys::CUexternalMemory>,
    address: u64,
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: both came from the driver, and the GPU is idle.
        let _ = self.gpu.call("release a Direct3D buffer", || unsafe {
            let freed = if self.address == 0 { Ok(()) } else { result::free_sync(self.address) };
            freed.and(result::external_memory::destroy_external_memory(self.external.0))
        });
    }
}

impl DirectStorage {
    /// A driver for copies to `gpu`. It takes about `staging` bytes of that GPU's memory.
    pub fn new(gpu: &'static Gpu, staging: u64) -> Result<Self> {
        load_libraries()?;
        let luid = u64::from_le_bytes(gpu.luid()?);
        let luid = LUID { LowPart: luid as u32, HighPart: (luid >> 32) as i32 };
        let mut device = None;
        // SAFETY: the only pointer is to `device`, which outlives the call.
        let factory = unsafe {
            let adapters = CreateDXGIFactory1::<IDXGIFactory4>();
            let adapter: IDXGIAdapter =
                adapters.and_then(|all| all.EnumAdapterByLuid(luid)).map_err(failed("find the GPU"))?;
            d3d::D3D12CreateDevice(&adapter, D3D_FEATURE_LEVEL_12_0, &mut device).map_err(failed("open the GPU"))?;
            ds::runtime_loaded::DStorageGetFactory().map_err(failed("start"))?
        };
        let device = device.ok_or_else(windows::core::Error::empty).map_err(failed("open the GPU"))?;
        let layout =
            StagingLayout { lanes: 2, batch: (staging / SPAN / 2).clamp(1, 8) as usize, span: SPAN, alignment: 4096 };
        Ok(Self { gpu, device: FreeThreaded(device), factory: FreeThreaded(factory), layout })
    }

    /// Makes a Direct3D buffer of `size` bytes that can be shared with CUDA.
    fn shared_buffer(&self, size: u64) -> windows::core::Result<d3d::ID3D12Resource> {
        let heap = d3d::D3D12_HEAP_PROPERTIES { Type: d3d::D3D12_HEAP_TYPE_DEFAULT, ..Default::default() };
        let buffer = d3d::D3D12_RESOURCE_DESC {
            Dimension: d3d::D3D12_RESOURCE_DIMENSION_BUFFER,
            Width: size,
            Height: 1,
            DepthOrArraySize: 1,
            MipLevels: 1,
            SampleDesc: DXGI_SAMPLE_DESC { Count: 1, Quality: 0 },
            Layout: d3d::D3D12_TEXTURE_LAYOUT_ROW_MAJOR,
            ..Default::default()
        };
        let (flags, state, mut resource) = (d3d::D3D12_HEAP_FLAG_SHARED, d3d::D3D12_RESOURCE_STATE_COMMON, None);
        // SAFETY: all that is pointed to outlives the call.
        unsafe { self.device.0.CreateCommittedResource(&heap, flags, &buffer, state, None, &mut resource) }?;
        resource.ok_or_else(windows::core::Error::empty)
    }

    /// Makes the Direct3D buffer `resource` reachable as CUDA memory.
    fn import(&self, resource: &d3d::ID3D12Resource, size: u64) -> Result<DeviceMemory> {
        // SAFETY: zero is valid for every field of the description but its type, which is written first. The driver
        // keeps its own reference, so the handle can be closed. The lane keeps the resource for as long as the memory.
        unsafe {
            let handle = self.device.0.CreateSharedHandle(resource, None, GENERIC_ALL.0, PCWSTR::null());
            let handle = handle.map_err(failed("share its buffer"))?;
            let mut description = std::mem::MaybeUninit::<sys::CUDA_EXTERNAL_MEMORY_HANDLE_DESC>::zeroed();
            let kind = sys::CUexternalMemoryHandleType::CU_EXTERNAL_MEMORY_HANDLE_TYPE_D3D12_RESOURCE;
            (&raw mut (*description.as_mut_ptr()).type_).write(kind);
            let mut description = description.assume_init();
            description.handle.win32.handle = handle.0;
            (description.size, description.flags) = (size, sys::CUDA_EXTERNAL_MEMORY_DEDICATED);
            let mut external = std::ptr::null_mut();
            let import = || sys::cuImportExternalMemory(&mut external, &description).result();
            let imported = self.gpu.call("import a Direct3D buffer", import);
            CloseHandle(handle).map_err(failed("share its buffer")).and(imported)?;

            let mut hold = Imported { gpu: self.gpu, external: FreeThreaded(external), address: 0 };
            let map = || result::external_memory::get_mapped_buffer(external, 0, size);
            hold.address = self.gpu.call("map a Direct3D buffer", map)?;
            Ok(DeviceMemory::foreign(self.gpu, hold.address, size as usize, Box::new(hold)))
        }
    }
}

impl Driver for DirectStorage {
    type File = FreeThreaded<IDStorageFile>;
    type Lane = DirectStorageLane;

    fn shape(&self) -> StagingLayout {
        self.layout
    }

    fn open(&self, _: File, path: &Path) -> Result<Self::File> {
        // SAFETY: the name outlives the call.
        unsafe { self.factory.0.OpenFile(&HSTRING::from(path)) }.map(FreeThreaded).map_err(failed("open the file"))
    }

    fn lane(&self) -> Result<DirectStorageLane> {
        let size = self.layout.batch as u64 * SPAN;
        let resource = self.shared_buffer(size).map_err(failed("make its buffer"))?;
        let memory = self.import(&resource, size)?;
        // SAFETY: the description borrows the device without counting a reference, and is not dropped as one.
        let (queue, status) = unsafe {
            let description = ds::DSTORAGE_QUEUE_DESC {
                SourceType: ds::DSTORAGE_REQUEST_SOURCE_FILE,
                Capacity: ds::DSTORAGE_MIN_QUEUE_CAPACITY as u16,
                Priority: ds::DSTORAGE_PRIORITY_NORMAL,
                Name: PCSTR::null(),
                Device: readonly_copy(&self.device.0),
            };
            (self.factory.0.CreateQueue(&description), self.factory.0.CreateStatusArray(1, PCSTR::null()))
        };
        let (queue, status) = (queue.map_err(failed("make a queue"))?, status.map_err(failed("make a queue"))?);
        Ok(DirectStorageLane {
            queue: FreeThreaded(queue),
            status: FreeThreaded(status),
            memory,
            resource: FreeThreaded(resource),
        })
    }

    fn read(
        &self,
        lane: &mut DirectStorageLane,
        file: &Self::File,
        spans: &[Range<u64>],
        sink: &mut SpanSink,
    ) -> Result<()> {
        assert!(spans.len() <= self.layout.batch && spans.iter().all(|span| length(span) as u64 <= SPAN));
        let mut options = ds::DSTORAGE_REQUEST_OPTIONS::default();
        options.set_SourceType(ds::DSTORAGE_REQUEST_SOURCE_FILE);
        options.set_DestinationType(ds::DSTORAGE_REQUEST_DESTINATION_BUFFER);
        let (queue, status, deadline) = (&lane.queue.0, &lane.status.0, Instant::now() + QUEUE_DEADLINE);
        // SAFETY: each request is inside its own slot. What they borrow is kept until they end, or else for good.
        unsafe {
            for (number, span) in (0..).zip(spans) {
                let size = length(span) as u32;
                let from = ds::DSTORAGE_SOURCE_FILE { Source: readonly_copy(&file.0), Offset: span.start, Size: size };
                let resource = readonly_copy(&lane.resource.0);
                let to = ds::DSTORAGE_DESTINATION_BUFFER { Resource: resource, Offset: number * SPAN, Size: size };
                queue.EnqueueRequest(&ds::DSTORAGE_REQUEST {
                    Options: options,
                    Source: ds::DSTORAGE_SOURCE { File: ManuallyDrop::new(from) },
                    Destination: ds::DSTORAGE_DESTINATION { Buffer: ManuallyDrop::new(to) },
                    UncompressedSize: size,
                    CancellationTag: 0,
                    Name: PCSTR::null(),
                });
            }
            queue.EnqueueStatus(status, 0);
            queue.Submit();
            while !status.IsComplete(0) {
                if Instant::now() > deadline {
                    std::mem::forget((queue.clone(), status.clone(), lane.resource.0.clone(), file.0.clone()));
                    return Err(Error::new(
                        format!("DirectStorage gave no answer for {QUEUE_DEADLINE:?}"),
                        "check the disk",
                    ));
                }
                std::thread::sleep(Duration::from_micros(200));
            }
            status.GetHResult(0).map_err(failed("read"))?;
        }
        spans.iter().enumerate().try_for_each(|(number, span)| {
            let start = number * SPAN as usize;
            sink(number, Staged::Device(lane.memory.all().part(start..start + length(span))))
        })
    }
}
