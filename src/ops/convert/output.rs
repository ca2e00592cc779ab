//! Which files a conversion puts into its folder, and which of those that are there it replaces.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::options::{ConvertOptions, Format};
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::MANIFEST;
use crate::format::signature::SIGNATURE;
use crate::model::OpenModel;
use crate::ops::destination::{self, LockedDestination, Sources, Update};
use crate::resolve::Need;
use crate::resolve::written_files::{WrittenFile, WrittenFiles, folders_above};
use crate::{Error, ErrorKind, Result};

pub(super) struct Output {
    /// The source's other files, which are copied as they are.
    pub companions: Vec<Arc<SourceFile>>,
    /// Whether a manifest of the new weights is written.
    pub has_manifest: bool,
    /// The source's weights that lie in the folder itself, and stay there.
    pub sources_in_place: Vec<Arc<SourceFile>>,
    /// The files of an earlier conversion that this one replaces.
    pub leaving: Vec<String>,
    pub left_out: Vec<String>,
    update: Arc<Update>,
    /// Each with its topic. They are given only if the conversion succeeds.
    warnings: Vec<(&'static str, String)>,
}

impl Output {
    /// Plans for the new files `weights` in `folder`, which is locked. It fails if the folder is known to be in the
    /// way.
    pub async fn plan(model: &OpenModel, folder: &Path, weights: &[String], options: &ConvertOptions) -> Result<Self> {
        let is_in_place = |file: &Arc<SourceFile>| file.is_at(&folder.join(&file.name));
        let read = model.needed(Need::Weights);
        let (mut companions, mut left_out) = companions_of(model, folder, &read, weights);
        let mut sources = Sources::default();
        sources.add(model.files(), &companions, folder);
        for snapshot in &model.snapshots {
            sources.add(&snapshot.files, &snapshot.files.needed(Need::Weights), folder);
        }
        if let Some(name) = weights.iter().find(|name| sources.contains(folder, name)) {
            let message = format!("`{}` would be both read and written", folder.join(name).display());
            let hint = "use another folder, or name the original's index or file";
            return Err(Error::new(ErrorKind::Conflict, message, hint));
        }
        let expected = read.iter().filter(|file| sources.contains(folder, &file.name)).chain(&companions);
        let expected = expected.map(|file| file.name.clone()).collect();
        companions.retain(|file| !is_in_place(file));
        if read.iter().all(is_in_place) {
            // The folder is the source's own, and keeps all that it has.
            left_out.clear();
        }

        let written = WrittenFiles::read(folder);
        let leaving = earlier_conversion(&written, folder, &read, &sources, weights);
        let mut warnings = Vec::new();
        if destination::is_hidden_by_others(folder, weights, &leaving) && read.iter().any(is_in_place) {
            let message = format!(
                "a load of `{}` still takes the source's files, or refuses to choose, until they are removed",
                folder.display()
            );
            warnings.push(("hidden", message));
        }
        let mut has_manifest = options.format == Format::Safetensors;
        let manifest_stays = folder.join(MANIFEST).symlink_metadata().is_ok() && !leaving.contains(&MANIFEST.into());
        if has_manifest && manifest_stays {
            let folder = folder.display();
            let message = format!("`{folder}` has a manifest already; run `mega manifest` to add the new files to it");
            warnings.push(("manifest", message));
            has_manifest = false;
        }

        let mut incoming: Vec<_> = companions.iter().map(|file| file.name.clone()).collect();
        if has_manifest {
            incoming.push(MANIFEST.into());
        }
        incoming.extend_from_slice(weights);
        let update = Arc::new(Update {
            folder: folder.into(),
            written,
            incoming,
            superseded: leaving.iter().cloned().collect(),
            weights: weights.to_vec(),
            variant: None,
            expected,
            sources,
            force: options.force,
        });
        let sources_in_place = read.into_iter().filter(is_in_place).collect();
        let output = Self { companions, has_manifest, sources_in_place, leaving, left_out, update, warnings };
        output.check(destination::is_known_to_differ).await?;
        Ok(output)
    }

    /// Fails if a file of the user's differs from a companion. They are staged, and the weights are yet to be written.
    pub async fn check_companions(&self, destination: &LockedDestination) -> Result<()> {
        let stage = destination.stage.hidden_path.clone();
        self.check(move |file, theirs| destination::files_differ(&stage.join(&file.name), theirs)).await
    }

    /// Fails if the conversion would be refused, whatever the new weights come to. `differs` compares a companion.
    async fn check(&self, differs: impl Fn(&SourceFile, &Path) -> bool + Send + 'static) -> Result<()> {
        let update = self.update.clone();
        let companions: BTreeMap<_, _> = self.companions.iter().map(|file| (file.name.clone(), file.clone())).collect();
        let plan = move || {
            let differs =
                |name: &str| companions.get(name).is_some_and(|file| differs(file, &update.folder.join(name)));
            update.plan(|name| Ok(differs(name)))
        };
        blocking(plan).await.map(drop)
    }

    /// Puts the files in place, once all are staged.
    pub async fn commit(self, context: &Context, destination: Arc<LockedDestination>) -> Result<()> {
        let update = self.update;
        let commit = move || {
            let stage = &destination.stage;
            let differs =
                |name: &str| destination::files_differ(&stage.hidden_path.join(name), &stage.folder.join(name));
            let changes = update.plan(|name| Ok(differs(name)))?;
            destination.commit(&changes, |_, stamp| WrittenFile::converted(stamp))
        };
        blocking(commit).await?;
        for (topic, message) in self.warnings {
            context.reporter.warn(topic, message);
        }
        Ok(())
    }
}

/// The companions that can lie beside the new `weights`, and the paths that are neither among them nor `read`.
fn companions_of(
    model: &OpenModel,
    folder: &Path,
    read: &[Arc<SourceFile>],
    weights: &[String],
) -> (Vec<Arc<SourceFile>>, Vec<String>) {
    let files = model.files();
    let read: BTreeSet<_> = read.iter().map(|file| file.name.as_str()).collect();
    let mut companions = destination::without_destination(files, folder);
    // With a list of sources, the later ones may lie beside the first.
    companions.retain(|file| !read.contains(file.name.as_str()));

    let is_output = |name: &str| name == MANIFEST || weights.iter().any(|output| output == name);
    let collides = |file: &mut Arc<SourceFile>| is_output(&file.name) || folders_above(&file.name).any(is_output);
    let mut left_out = files.left_out.clone();
    left_out.extend(companions.extract_if(.., collides).map(|file| file.name.clone()));
    // The source's signature does not cover the new weights.
    left_out.extend(companions.extract_if(.., |file| file.name == SIGNATURE).map(|file| file.name.clone()));
    if model.needs_mega_signatures() {
        // Only the weights that are read have had their signatures checked.
        let unsigned = companions.extract_if(.., |file| layout::holds_weights(&file.name));
        left_out.extend(unsigned.map(|file| file.name.clone()));
    }
    left_out.retain(|name| !read.contains(name.as_str()));
    left_out.sort();
    (companions, left_out)
}

/// The files of an earlier conversion in `folder` that the new `weights` replace.
fn earlier_conversion(
    written: &WrittenFiles,
    folder: &Path,
    read: &[Arc<SourceFile>],
    sources: &Sources,
    weights: &[String],
) -> Vec<String> {
    let converted =
        written.files.iter().filter(|(name, entry)| entry.is_converted() && entry.is_untouched(folder, name));
    let mut leaving: Vec<_> = converted.map(|(name, _)| name.clone()).collect();
    // What is being read may be only a part of the earlier conversion, of which the rest must then stay.
    let reads_earlier = read.iter().any(|file| leaving.contains(&file.name) && sources.contains(folder, &file.name));
    leaving.retain(|name| !sources.contains(folder, name) && (!reads_earlier || weights.contains(name)));
    leaving
}
