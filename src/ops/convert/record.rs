//! Writes the [`ConversionRecord`] of a conversion into its source's own folder.

use std::path::Path;
use std::sync::Arc;

use super::plan::Part;
use crate::Result;
use crate::base::os;
use crate::base::runtime::all;
use crate::file::SourceFile;
use crate::format::layout;
use crate::resolve::conversion_record::{self, ConversionRecord, ConvertedFrom};
use crate::resolve::local_names;
use crate::transfer::files_at_once;

/// Adds the record to the metadata of `part`, if some of `sources` lie in its folder. They, and the files `leaving`
/// that the conversion replaces, are named by their paths below `root`.
pub(super) async fn add_to(
    part: &mut Part,
    root: &Path,
    sources: &[Arc<SourceFile>],
    leaving: &[String],
) -> Result<()> {
    let prefix = layout::parent(&part.shards[0].name).to_owned();
    let own: Vec<_> = sources.iter().filter(|file| file.name.starts_with(&prefix)).collect();
    let Some(first) = own.first() else { return Ok(()) };
    let describe = async |file: &Arc<SourceFile>| {
        let modified = conversion_record::modified(&root.join(&file.name));
        let hashes = conversion_record::hashes(file).await?;
        file.check_unmoved()?;
        Ok(ConvertedFrom { name: file.name[prefix.len()..].into(), size: file.size, modified, hashes })
    };
    let at_once = files_at_once(&first.context).min(os::cores());
    let sources = all(own.iter().copied().map(describe).collect(), at_once).await?;

    let mut others = local_names(&root.join(&prefix));
    others.retain(|name| {
        let is_source = sources.iter().any(|source| source.name == *name);
        layout::is_weights_or_index(name) && !is_source && !leaving.contains(&format!("{prefix}{name}"))
    });
    let metadata = if part.index.is_some() { &mut part.metadata } else { &mut part.shards[0].metadata };
    ConversionRecord::new(sources, others).write(metadata);
    Ok(())
}
