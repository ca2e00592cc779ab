//! Compare-and-swap for small files in a bucket, such as the journal and the manifest.
//!
//! Stores differ in how they support conditional writes, so the writer starts with the standard form and falls back as
//! it learns. Without conditions it reads the file before each write. That leaves a short race, so it warns.

use std::sync::Mutex;

use mega_remote::{Condition, Document, Put, Uploader};

use crate::base::runtime::locked;
use crate::context::Context;
use crate::format::manifest;
use crate::{Error, ErrorKind, Result};

/// Enough rounds for every fallback, and for a few lost replies.
const MAX_ATTEMPTS: usize = 12;

/// The form of conditional write that the store supports.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ConditionStyle {
    /// `If-Match` with the ETag in quotes, as HTTP specifies.
    Quoted,
    /// `If-Match` with an ETag that has no quotes.
    Bare,
    /// None, so the file is read before each write.
    Unsupported,
}

/// Replaces small files in one folder, unless someone else has changed them.
pub(crate) struct ConditionalWriter<'a> {
    context: &'a Context,
    pub to: &'a Uploader,
    style: Mutex<ConditionStyle>,
}

impl<'a> ConditionalWriter<'a> {
    pub fn new(context: &'a Context, to: &'a Uploader) -> Self {
        Self { context, to, style: Mutex::new(ConditionStyle::Quoted) }
    }

    /// The current content and ETag of the file `name`, or `None` if it does not exist.
    pub async fn read(&self, name: &str) -> Result<Option<Document>> {
        Ok(self.to.place().read_current(name, manifest::MAX_MANIFEST_SIZE as usize).await?)
    }

    /// Finds out whether the store obeys conditions, by writing `bytes` on the condition that the file `name` is
    /// absent. The file must exist with that content. If the store writes it anyway, this returns its new ETag.
    pub async fn test_conditions(&self, name: &str, bytes: Vec<u8>) -> Result<Option<String>> {
        if *locked(&self.style) != ConditionStyle::Unsupported
            && let Put::Stored(etag) = self.to.put(name, bytes, Condition::Absent).await?
        {
            self.give_up_conditions("ignores the conditions of writes");
            return Ok(Some(etag));
        }
        Ok(None)
    }

    fn give_up_conditions(&self, what: &str) {
        *locked(&self.style) = ConditionStyle::Unsupported;
        let message =
            format!("the store {what}, so two pushes to `{}` at once may not notice each other", self.to.place());
        self.context.reporter.warn("conditions", message);
    }

    /// Writes `bytes` to the file `name` if its ETag is `expected`, or if `is_ours` accepts its content. An `expected`
    /// of `None` means that the file is absent. Returns the new ETag, or `None` if someone else has changed the file.
    pub async fn replace(
        &self,
        name: &str,
        bytes: &[u8],
        mut expected: Option<String>,
        is_ours: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<String>> {
        let mut was_refused = false;
        for _ in 0..MAX_ATTEMPTS {
            let style = *locked(&self.style);
            let quoted = expected.as_ref().map(|etag| format!("\"{etag}\""));
            let etag = if style == ConditionStyle::Quoted { &quoted } else { &expected };
            let condition = match etag {
                Some(etag) => Condition::Matches(etag),
                None => Condition::Absent,
            };
            if style != ConditionStyle::Unsupported {
                match self.to.put(name, bytes.into(), condition).await? {
                    Put::Stored(etag) => return Ok(Some(etag)),
                    Put::Unsupported => *locked(&self.style) = ConditionStyle::Unsupported,
                    Put::Unmet => {}
                }
            }

            let now = self.read(name).await?;
            let is_as_expected = now.as_ref().map(|now| &now.etag) == expected.as_ref();
            match now {
                // An earlier attempt succeeded, and its reply was lost.
                Some(now) if now.bytes == bytes => return Ok(Some(now.etag)),
                Some(now) if !is_as_expected && is_ours(&now.bytes) => {
                    expected = Some(now.etag);
                    continue;
                }
                _ if !is_as_expected => return Ok(None),
                _ => {}
            }

            // The condition holds, and yet the file has not been written.
            if *locked(&self.style) == ConditionStyle::Unsupported {
                let Put::Stored(etag) = self.to.put(name, bytes.into(), Condition::None).await? else { break };
                // Warn only here: this success shows that the condition was what the store objected to.
                self.give_up_conditions("has no conditional writes");
                return Ok(Some(etag));
            } else if style == ConditionStyle::Quoted && expected.is_some() {
                *locked(&self.style) = ConditionStyle::Bare;
            } else if !was_refused {
                // One refusal proves nothing: the file may have been created and removed between the two requests.
                was_refused = true;
            } else {
                self.give_up_conditions("refuses conditional writes whose condition holds");
            }
        }
        let message = format!("the store keeps refusing to write `{}`", self.to.place().join(name));
        Err(Error::new(ErrorKind::Unsupported, message, "check that the endpoint is an S3 store"))
    }
}
