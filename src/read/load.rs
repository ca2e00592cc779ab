//! One attempt at a load: opens a source, and reads the chosen tensors.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::fill::read_at_once;
use super::loaded::Loaded;
use super::log::ReadLog;
use super::model::Model;
use super::options::ReadOptions;
use super::reader::ModelReader;
use super::request::TensorRequest;
use super::speculation::SpeculativeRead;
use crate::base::os;
use crate::context::Context;
use crate::model::OpenModel;
use crate::resolve::{Need, Purpose, Snapshot, Source};
use crate::{Backend, Device, Result};

/// What is known of the function that names the tensors to load. Not part of the stable interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chooser {
    /// It may have side effects, so it is called only for the version that is loaded.
    Unknown,
    /// It has no side effects, so it may be called for a cached version too.
    Pure,
    /// It has no side effects, and names every tensor.
    All,
}

/// Opens `source`, and reads the tensors that `choose` names.
pub(crate) async fn load(
    context: &Arc<Context>,
    log: &Arc<ReadLog>,
    source: &Source,
    options: ReadOptions,
    choose: &impl Fn(&Model) -> Vec<String>,
    chooser: Chooser,
) -> Result<Loaded> {
    // The shortcuts below are for an ordinary load: one that copies through the cache, with no checks beforehand.
    let settings = &context.options;
    let is_copied = matches!(settings.backend, Backend::Auto | Backend::NoGds) && !options.borrow;
    let is_ordinary = is_copied && !options.verify && !settings.offline;
    let purpose = if is_ordinary && chooser == Chooser::All { Purpose::AllTensors } else { Purpose::Tensors };

    let open = OpenModel::open(context.clone(), source.clone(), purpose);
    let opening = context.spawn(context.reporter.meters.call("open", open))?;
    let mut speculation = None;
    // There is nothing to gain for a GPU, which takes longer to start than the store does to answer.
    if is_ordinary && chooser != Chooser::Unknown && options.device == Device::Cpu {
        speculation = SpeculativeRead::start(context, source, purpose, options, choose).await;
    }
    let reader = ModelReader::new(opening.await?, log.clone());
    // An ordinary warm load ends here. A cold one, or one whose cached version is out of date, goes on to read.
    if let Some(speculation) = speculation
        && let Some(loaded) = reader.spawn(speculation.finish(reader.clone()))?.await?
    {
        trim_heap_for(loaded.tensors.len());
        return Ok(loaded);
    }

    let revalidation = reader.spawn(revalidate_if_fetched(reader.clone()))?;
    let model = Model { reader };
    let requests = TensorRequest::for_each_name(&model.reader.model, &choose(&model))?;
    trim_heap_for(requests.len());
    let (loaded, ()) = tokio::try_join!(read_at_once(&model.reader, requests, options, None), revalidation)?;
    drop(model);
    trim_heap_for(loaded.tensors.len());
    Ok(loaded)
}

/// With very many `tensors`, each step of a load leaves tens of megabytes free, on another thread than the next step's.
fn trim_heap_for(tensors: usize) {
    if tensors >= 20_000 {
        os::trim_heap();
    }
}

/// Opening a model of very many small shards fetches them all. Its revalidation can then run beside the read.
async fn revalidate_if_fetched(reader: Arc<ModelReader>) -> Result<()> {
    let model = &reader.model;
    let has_fetched_shards = model.shards.iter().any(|shard| shard.file.was_fetched_early.load(Relaxed));
    let is_cached =
        |snapshot: &Snapshot| snapshot.files.shards[0].is_remote() && snapshot.files.are_on_disk(Need::Weights);
    if has_fetched_shards && model.snapshots.iter().all(is_cached) {
        model.revalidate(true).await?;
    }
    Ok(())
}
