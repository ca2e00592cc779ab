//! The values that go to and come from an [`Uploader`](crate::Uploader).

use serde::{Deserialize, Serialize};

/// What a put requires of the object that is there now.
#[derive(Clone, Copy, Debug)]
pub enum Condition<'a> {
    /// Nothing.
    None,
    /// That there is no such object.
    Absent,
    /// That it has this ETag. The text is sent in `If-Match` exactly as it is given.
    Matches(&'a str),
}

/// How a put ended.
#[derive(Debug)]
pub enum Put {
    /// The object was written, and has this ETag.
    Stored(String),
    /// The condition did not hold.
    Unmet,
    /// The store has no conditional writes.
    Unsupported,
}

/// An upload in parts. A push's journal stores this, so its serialised form is fixed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upload {
    /// The file's path below the folder.
    pub name: String,
    /// The store's id for the upload.
    pub id: String,
    /// Random text that the finished object carries in its metadata, which shows that this upload made it.
    pub(super) token: String,
    /// A hash of the encryption and the ACL that it was begun with. Empty if there were none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) protection: String,
    /// On Azure, the length of its blocks' ids, if another tool's blocks have fixed that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) block_id_length: Option<usize>,
}

/// A part of an upload that the store has.
#[derive(Clone, Debug, Deserialize)]
pub struct Part {
    /// Its number, counted from 1.
    #[serde(rename = "PartNumber")]
    pub number: usize,
    /// Its ETag, with the quotes. For most stores, that is the part's MD5.
    #[serde(rename = "ETag")]
    pub etag: String,
}
