//! The result of a search for a model's files, as it is built up.

use std::sync::Arc;

use crate::file::SourceFile;
use crate::format::Index;
use crate::resolve::file_set::{FileSet, ListingSummary};
use crate::resolve::folder::Folder;

pub(crate) struct Found {
    pub files: FileSet,
    /// `files.indexes`, parsed.
    pub indexes: Vec<Index>,
    /// The folders that the weights were found in, the model's own first. The walk for companions starts from them.
    pub(super) folders: Vec<Folder>,
}

impl Found {
    /// No files yet, in `folder`.
    pub(super) fn empty(folder: &Folder) -> Self {
        let mut files = FileSet::empty(folder.root.clone(), folder.manifest.clone());
        files.signature = folder.signature.clone();
        files.listings.push(ListingSummary::of(folder));
        Self { files, indexes: Vec::new(), folders: vec![folder.clone()] }
    }

    pub(super) fn with_shards(folder: &Folder, shards: Vec<Arc<SourceFile>>) -> Self {
        let mut found = Self::empty(folder);
        found.files.shards = shards;
        found
    }

    pub(super) fn add_index(&mut self, file: Arc<SourceFile>, index: Index) {
        self.files.indexes.push(file);
        self.indexes.push(index);
    }

    /// Adds the weights that were found in a subfolder.
    pub(super) fn add_subfolder(&mut self, inner: Self) {
        self.files.indexes.extend(inner.files.indexes);
        self.files.shards.extend(inner.files.shards);
        self.files.listings.extend(inner.files.listings);
        self.files.early_reads.extend(inner.files.early_reads);
        self.files.is_plain |= inner.files.is_plain;
        self.indexes.extend(inner.indexes);
        self.folders.extend(inner.folders);
    }
}
