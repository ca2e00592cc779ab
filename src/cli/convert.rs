//! `mega convert`: writes a model into a local folder as MEGA or safetensors.

use serde_json::json;

use super::args::Convert;
use super::invocation::Invocation;
use super::output::Output;
use super::text::{counted, print_left_out, traffic_line};
use crate::base::error::size;
use crate::{ConvertOptions, Result};

pub(super) fn convert(invocation: &mut Invocation<'_>, arguments: &Convert) -> Result<Output> {
    let compression = arguments.compress.then(Default::default);
    let mut options =
        ConvertOptions { format: arguments.format, compression, force: arguments.force, ..ConvertOptions::default() };
    options.set_shard_size(&arguments.shard_size)?;
    let work = invocation.loader.convert(invocation.common.source(&arguments.source), &arguments.folder, options);
    let done = invocation.console.wait_for(work)?;
    let stats = invocation.loader.stats();
    print_left_out(&done.left_out, "");

    let tensors = counted(done.tensors as u64, "tensor");
    let shards = counted(done.shards.len() as u64, "shard");
    let stored =
        if arguments.compress { format!(", compressed to {}", size(done.stored_bytes)) } else { String::new() };
    let what = format!("{tensors}, {}{stored}", size(done.bytes));
    let folder = done.path.display();
    let text = format!("wrote {what}, as {shards} in {folder} in {:.2} s\n{}", stats.seconds, traffic_line(&stats));
    let mut json = serde_json::to_value(&done).unwrap_or_else(|_| json!({}));
    json["stats"] = json!(stats);
    Ok(Output::new(json, text))
}
