//! The names in one folder that weights are chosen among.
//!
//! They come from the folder's listing. Where there is none, the usual names of weight files are requested one by one.

use std::sync::Arc;

use crate::file::SourceFile;
use crate::format::layout::{self, ChosenWeights};
use crate::resolve::folder::Folder;
use crate::resolve::source::Selection;
use crate::{Error, ErrorKind, Result};

pub(super) struct Candidates<'a> {
    pub folder: &'a Folder,
    pub selection: &'a Selection,
    /// The files that were found by requesting usual names. Empty if the folder has a listing.
    pub probed: Vec<Arc<SourceFile>>,
}

impl<'a> Candidates<'a> {
    /// Only the names in the folder's listing, if it has one. This takes no request.
    pub fn listed(folder: &'a Folder, selection: &'a Selection) -> Self {
        Self { folder, selection, probed: Vec::new() }
    }

    /// The names in the folder's listing, or else the first group of usual names for `variant` of which it has any.
    pub async fn listed_or_probed(folder: &'a Folder, selection: &'a Selection, variant: Option<&str>) -> Result<Self> {
        if folder.is_listed() {
            return Ok(Self::listed(folder, selection));
        }
        let mut refusal = None;
        for names in layout::USUAL_WEIGHTS {
            let spell = |name: &&str| variant.map_or(name.to_string(), |variant| layout::with_variant(name, variant));
            let mut probed = Vec::new();
            for answer in folder.files(&names.iter().map(spell).collect::<Vec<_>>()).await? {
                match answer {
                    Ok(file) => probed.push(file),
                    Err(error) if error.kind() != ErrorKind::NotFound => refusal = refusal.or(Some(error)),
                    Err(_) => {}
                }
            }
            if !probed.is_empty() {
                return Ok(Self { folder, selection, probed });
            }
        }
        Err(refusal.unwrap_or_else(|| {
            let message = format!("`{folder}` cannot be listed, and has no weights under a usual name");
            Error::new(ErrorKind::NotFound, message, "check the URL, or give that of the index or the weight file")
        }))
    }

    /// The names, without those that the user's patterns exclude.
    pub fn names(&self) -> Vec<&str> {
        let probed = self.probed.iter().map(|file| self.short_name(file));
        self.folder.names().into_iter().chain(probed).filter(|name| self.is_allowed(name)).collect()
    }

    /// Whether the user's patterns allow the file `name`.
    pub fn is_allowed(&self, name: &str) -> bool {
        let choice = &self.selection.choice;
        !choice.may_remove() || choice.takes(&self.folder.path_of(name), true)
    }

    /// The name of `file` within this folder.
    pub fn short_name<'f>(&self, file: &'f SourceFile) -> &'f str {
        &file.name[self.folder.prefix.len()..]
    }

    /// The file `name`, if a probe has opened it.
    pub fn probed_file(&self, name: &str) -> Option<Arc<SourceFile>> {
        self.probed.iter().find(|file| self.short_name(file) == name).cloned()
    }

    /// Opens the file `name`, unless a probe has already.
    pub async fn file(&self, name: &str) -> Result<Arc<SourceFile>> {
        match self.probed_file(name) {
            Some(file) => Ok(file),
            None => self.folder.file(name).await,
        }
    }

    /// Chooses one set of weights, by names alone.
    pub fn choose(&self, variant: Option<&str>) -> Result<ChosenWeights> {
        let present = layout::choose(&self.folder.to_string(), &self.names(), variant);
        // Only a manifest can show that a whole set is missing, or one of several files without numbers. Its choice is
        // returned then, so that opening the files fails and names what is missing.
        if let Some(published) = self.choose_from_manifest(variant) {
            let lacks_files = match (&present, &published) {
                (Err(error), _) => error.kind() == ErrorKind::NotFound,
                (Ok(ChosenWeights::Files { names, .. }), ChosenWeights::Files { names: all, .. }) => {
                    names.len() < all.len() && names.iter().all(|name| all.binary_search(name).is_ok())
                }
                _ => false,
            };
            if lacks_files {
                return Ok(published);
            }
        }
        match present {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(error.with_suffix(&self.folder.endpoint_note())),
            other => other,
        }
    }

    fn choose_from_manifest(&self, variant: Option<&str>) -> Option<ChosenWeights> {
        let manifest = self.folder.manifest.parsed.as_ref()?;
        let names: Vec<_> = manifest.names(&self.folder.prefix).filter(|name| self.is_allowed(name)).collect();
        layout::choose("", &names, variant).ok()
    }
}
