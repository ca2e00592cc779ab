//! [`Gds`], the driver that moves spans between files and staging buffers through cuFile.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use super::batch::Batch;
use super::buffer::{ALIGNMENT, StagingBuffer, padded_length};
use super::ffi::{Direction, Functions, coded_failure, failure};
use super::file::GdsFile;
use super::settings::{Compat, Engine, Mode, Settings};
use super::start;
use super::storage::Storage;
use crate::cuda::Gpu;
use crate::driver::{Driver, SpanSink, StagingLayout, Writable};
use crate::error::{Error, Result};
use crate::util::length;

/// cuFile, set up for one destination.
pub struct Gds {
    functions: &'static Functions,
    gpu: Option<&'static Gpu>,
    engine: Engine,
    mode: Mode,
    /// A bit for each kind of storage that has a direct path.
    storage: u32,
    layout: StagingLayout,
    /// Why a batch was given up, if one was. Its buffers were leaked, so no more are made.
    abandoned_batch: OnceLock<Error>,
}

/// One thread's staging buffers, which are made as they are needed.
pub struct GdsLane {
    /// `None` for the `mt` engine.
    batch: Option<Batch>,
    /// One for each span of a call.
    buffers: Vec<StagingBuffer>,
}

impl Gds {
    /// Opens cuFile's driver, with staging buffers on `gpu` or else on the host. They take at most `staging` bytes.
    pub fn new(gpu: Option<&'static Gpu>, settings: Settings, staging: u64) -> Result<Self> {
        let opened = start::open(gpu, settings.compat)?;
        let mode = if gpu.is_some() { opened.mode } else { Mode::Compat };
        let refusal = match (settings.compat, mode) {
            (Compat::Off, Mode::Compat) => Some("it has no direct path here, and compat mode is off"),
            (Compat::Off, Mode::Unknown) => {
                Some("compat mode cannot be turned off; set allow_compat_mode in cufile.json")
            }
            (Compat::On, Mode::Direct | Mode::Unknown) => {
                Some("this process has already started it without compat mode")
            }
            _ => None,
        };
        if let Some(refusal) = refusal {
            return Err(failure("be used", refusal));
        }
        let span = (settings.max_request_size.min(staging) / ALIGNMENT).max(1) * ALIGNMENT;
        let buffers = (staging / span).max(1) as usize;
        let (lanes, batch) = match settings.engine {
            Engine::Mt => (settings.thread_count.clamp(1, buffers), 1),
            Engine::Batch => {
                let lanes = settings.batch_pool_size.clamp(1, buffers.div_ceil(4));
                (lanes, settings.batch_limit.clamp(1, opened.max_batch.min(buffers / lanes)))
            }
        };
        let layout = StagingLayout { lanes, batch, span, alignment: ALIGNMENT };
        Ok(Self {
            functions: opened.functions,
            gpu,
            engine: settings.engine,
            mode,
            storage: opened.storage,
            layout,
            abandoned_batch: OnceLock::new(),
        })
    }

    /// The path by which bytes move.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether the driver is set up to read `storage` directly.
    pub fn goes_direct_on(&self, storage: Storage) -> bool {
        self.storage & storage.bits != 0
    }

    /// Writes `spans` to `file`. `fill` is called first with the index of each span and the staging memory to put its
    /// bytes in. The file may grow up to 4 KiB past the end of the last span.
    pub fn write(
        &self,
        lane: &mut GdsLane,
        file: &GdsFile,
        spans: &[Range<u64>],
        mut fill: impl FnMut(usize, Writable<'_>) -> Result<()>,
    ) -> Result<()> {
        self.prepare(lane, spans)?;
        (0..spans.len())
            .try_for_each(|number| fill(number, lane.buffers[number].first_bytes(length(&spans[number]))))?;
        self.transfer(Direction::Write, lane, file, spans)
    }

    /// Checks that `spans` fit the layout, and makes the buffers that `lane` lacks for them.
    fn prepare(&self, lane: &mut GdsLane, spans: &[Range<u64>]) -> Result<()> {
        assert!(spans.len() <= self.layout.batch && spans.iter().all(|span| length(span) as u64 <= self.layout.span));
        if let Some(error) = self.abandoned_batch.get() {
            return Err(error.clone());
        }
        while lane.buffers.len() < spans.len() {
            lane.buffers.push(StagingBuffer::new(self.functions, self.gpu, self.layout.span as usize)?);
        }
        Ok(())
    }

    /// Moves each span between the file and the lane's buffer with the same index.
    fn transfer(&self, direction: Direction, lane: &mut GdsLane, file: &GdsFile, spans: &[Range<u64>]) -> Result<()> {
        let _current = self.gpu.map(Gpu::enter).transpose()?;
        let moved = match &mut lane.batch {
            Some(batch) => batch.run(direction, &mut lane.buffers, file, spans).inspect_err(|error| {
                if lane.buffers.is_empty() {
                    self.abandoned_batch.get_or_init(|| error.clone());
                }
            })?,
            None => vec![0; spans.len()],
        };
        // This loop does all of the `mt` engine's work, and finishes the transfers of a batch that fell short.
        for ((span, buffer), done) in spans.iter().zip(&mut lane.buffers).zip(moved) {
            self.transfer_rest(direction, file, span, buffer, done)?;
        }
        Ok(())
    }

    /// Moves `span`, of which `done` bytes have moved already, by blocking calls.
    fn transfer_rest(
        &self,
        direction: Direction,
        file: &GdsFile,
        span: &Range<u64>,
        buffer: &mut StagingBuffer,
        mut done: usize,
    ) -> Result<()> {
        let call = match direction {
            Direction::Read => self.functions.read,
            Direction::Write => self.functions.write,
        };
        while done < length(span) {
            let rest = padded_length(span) - done;
            let offset = span.start as i64 + done as i64;
            // SAFETY: the buffer has room for the padded span, and is borrowed for the call.
            match unsafe { call(file.handle, buffer.pointer(), rest, offset, done as i64) } {
                count @ 1.. => done += count as usize,
                0 => return Err(Error::new("the file ends early", "check that nothing is writing to it")),
                -1 => {
                    let error = io::Error::last_os_error();
                    if error.kind() != ErrorKind::Interrupted {
                        return Err(failure(direction.verb(), error));
                    }
                }
                code => return Err(coded_failure(direction.verb(), code.saturating_neg())),
            }
        }
        Ok(())
    }
}

impl Driver for Gds {
    type File = GdsFile;
    type Lane = GdsLane;

    fn shape(&self) -> StagingLayout {
        self.layout
    }

    fn open(&self, file: File, _: &Path) -> Result<GdsFile> {
        let _current = self.gpu.map(Gpu::enter).transpose()?;
        GdsFile::register(self.functions, file)
    }

    fn lane(&self) -> Result<GdsLane> {
        let _current = self.gpu.map(Gpu::enter).transpose()?;
        let batch = (self.engine == Engine::Batch).then(|| Batch::new(self.functions, self.gpu, self.layout.batch));
        Ok(GdsLane { batch: batch.transpose()?, buffers: Vec::new() })
    }

    fn read(&self, lane: &mut GdsLane, file: &GdsFile, spans: &[Range<u64>], sink: &mut SpanSink) -> Result<()> {
        self.prepare(lane, spans)?;
        self.transfer(Direction::Read, lane, file, spans)?;
        (0..spans.len())
            .try_for_each(|number| sink(number, lane.buffers[number].first_bytes(length(&spans[number])).into()))
    }
}
