//! A model whose components each have a folder, such as a diffusers pipeline's `unet/` and `vae/`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::candidates::Candidates;
use super::conflicts::open_unambiguous;
use super::found::Found;
use super::plain::with_foreign_formats;
use crate::base::error::some_of;
use crate::base::runtime::all;
use crate::file::SourceFile;
use crate::format::layout::{self, PIPELINE_INDEX};
use crate::format::parse_components;
use crate::resolve::folder::{Folder, may_be_absence};
use crate::resolve::source::{Need, Selection};
use crate::transfer::{read_document, reread_document};
use crate::{Error, ErrorKind, Result};

const UNFINISHED: &str = "finish the upload or the copy, or name one component's folder";
const COMPONENTS_AT_ONCE: usize = 16;

struct Component {
    /// It may have no weights, as a scheduler does.
    found: Found,
    /// Set if it lacks the variant that was asked for, and has its ordinary weights instead.
    variant_error: Option<Error>,
}

/// Opens the components that `index` names, or else those with usual names. `None` if none of them has weights.
pub(super) async fn open_pipeline(
    folder: &Folder,
    selection: &Selection,
    index: Option<Arc<SourceFile>>,
) -> Result<Option<Found>> {
    let mut prefixes = component_prefixes(folder, index.as_ref()).await?;
    let present = folder.names();
    let mut absent: Vec<_> =
        prefixes.extract_if(.., |prefix| folder.is_listed() && !present.contains(&prefix.as_str())).collect();
    let opening = prefixes.iter().map(|prefix| open_component(folder, selection, prefix));
    let components = all(opening.collect(), COMPONENTS_AT_ONCE).await?;
    let with_weights: Vec<_> = components.iter().filter(|it| !it.found.files.shards.is_empty()).collect();
    if with_weights.is_empty() {
        return Ok(None);
    }

    absent.retain(|prefix| selection.choice.enters(prefix, true));
    if !absent.is_empty() {
        // A name in the index may have been damaged on the way. A cached index was checked for that when it was
        // fetched.
        if let Some(index) = index.filter(|index| index.request_count.load(Relaxed) > 0) {
            reread_document(&index).await?;
        }
        report_absent(folder, selection.need(), &absent)?;
    }

    // A variant need not cover every component, but it must cover one.
    let variant_errors: Option<Vec<_>> = with_weights.iter().map(|it| it.variant_error.as_ref()).collect();
    if let Some([first, others @ ..]) = variant_errors.as_deref() {
        return Err(others.iter().fold((*first).clone(), |all, other| all.with_suffix(&format!("; {other}"))));
    }

    let mut found = Found::empty(folder);
    found.files.is_pipeline = true;
    for component in components {
        found.add_subfolder(component.found);
    }
    Ok(Some(found))
}

/// The folders of the components, each with its slash, sorted.
async fn component_prefixes(folder: &Folder, index: Option<&Arc<SourceFile>>) -> Result<Vec<String>> {
    let mut prefixes = Vec::new();
    if let Some(index) = index {
        prefixes.extend(read_document(index, parse_components).await?.into_iter().map(|name| name + "/"));
    }
    if prefixes.is_empty() {
        let is_component = |name: &&str| name.ends_with('/') && layout::is_usual_component(name);
        prefixes.extend(folder.names().into_iter().filter(is_component).map(String::from));
    }
    prefixes.sort();
    Ok(prefixes)
}

/// Fails if the pipeline cannot do without one of the `absent` components, and otherwise warns.
fn report_absent(folder: &Folder, need: Need, absent: &[String]) -> Result<()> {
    let was_published = |prefix: &str| match &folder.manifest.parsed {
        Some(manifest) if need != Need::Weights => manifest.names(prefix).next().is_some(),
        _ => false,
    };
    let message = format!("`{folder}` lacks {}, which its `{PIPELINE_INDEX}` names", some_of(absent));
    if absent.iter().any(|prefix| layout::must_have_weights(prefix) || was_published(prefix)) {
        return Err(Error::new(ErrorKind::NotFound, message, UNFINISHED));
    }
    folder.context.reporter.warn(&folder.to_string(), message);
    Ok(())
}

async fn open_component(pipeline: &Folder, selection: &Selection, prefix: &str) -> Result<Component> {
    let mut folder = pipeline.subfolder(prefix);
    if pipeline.is_listed() {
        folder = folder.list().await?;
    }
    let variants = if selection.variant.is_some() { vec![selection.variant(), None] } else { vec![None] };
    let mut variant_error = None;
    for variant in variants {
        let candidates = Candidates::listed_or_probed(&folder, selection, variant).await;
        match candidates.and_then(|candidates| Ok((candidates.choose(variant)?, candidates))) {
            Ok((choice, candidates)) => {
                return Ok(Component { found: open_unambiguous(&candidates, choice, variant).await?, variant_error });
            }
            Err(error) if may_be_absence(&error) => variant_error = Some(error),
            Err(error) => return Err(error),
        }
    }
    let has_other_format = selection.purpose.is_for_files() && folder.names().into_iter().any(layout::holds_weights);
    if layout::must_have_weights(prefix) && !has_other_format {
        let message = format!("the component `{folder}` has no weights{}", folder.endpoint_note());
        return Err(with_foreign_formats(&folder, Error::new(ErrorKind::NotFound, message, UNFINISHED)));
    }
    Ok(Component { found: Found::empty(&folder), variant_error: None })
}
