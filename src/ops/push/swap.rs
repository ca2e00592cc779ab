//! Conditional writes of small files in a bucket, in whichever way its store takes them.

use std::sync::Mutex;

use mega_remote::{Condition, Document, Put, Uploader};

use crate::base::runtime::locked;
use crate::context::Context;
use crate::format::manifest;
use crate::{Error, ErrorKind, Result};

/// How the store takes conditions.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Dialect {
    Quoted,
    /// Some compare `If-Match` with an ETag that has no quotes.
    Bare,
    /// It does not, so the file is looked at before each write.
    Off,
}

/// Replaces small files, unless someone else has.
pub(super) struct Swapper<'a> {
    context: &'a Context,
    pub to: &'a Uploader,
    dialect: Mutex<Dialect>,
}

impl<'a> Swapper<'a> {
    pub fn new(context: &'a Context, to: &'a Uploader) -> Self {
        Self { context, to, dialect: Mutex::new(Dialect::Quoted) }
    }

    pub async fn read(&self, name: &str) -> Result<Option<Document>> {
        Ok(self.to.place().read_current(name, manifest::LARGEST as usize).await?)
    }

    /// Finds out whether the store heeds conditions, by one that does not hold: `name` is there, and has `bytes`. If it
    /// does not, returns the file's new ETag.
    pub async fn test_conditions(&self, name: &str, bytes: Vec<u8>) -> Result<Option<String>> {
        if *locked(&self.dialect) != Dialect::Off
            && let Put::Stored(etag) = self.to.put(name, bytes, Condition::Absent).await?
        {
            self.give_up_conditions("ignores the conditions of writes");
            return Ok(Some(etag));
        }
        Ok(None)
    }

    fn give_up_conditions(&self, what: &str) {
        *locked(&self.dialect) = Dialect::Off;
        let message =
            format!("the store {what}, so two pushes to `{}` at once may not notice each other", self.to.place());
        self.context.reporter.warn("conditions", message);
    }

    /// Writes `bytes` over the version `expected`, or over one that `is_ours`. Returns the new ETag, or `None` if the
    /// file is another's.
    pub async fn swap(
        &self,
        name: &str,
        bytes: &[u8],
        mut expected: Option<String>,
        is_ours: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<String>> {
        let mut refusals = 0;
        for _ in 0..12 {
            let (dialect, quoted) = (*locked(&self.dialect), expected.as_ref().map(|etag| format!("\"{etag}\"")));
            let condition = match if dialect == Dialect::Quoted { &quoted } else { &expected } {
                Some(etag) => Condition::Matches(etag),
                None => Condition::Absent,
            };
            if dialect != Dialect::Off {
                match self.to.put(name, bytes.into(), condition).await? {
                    Put::Stored(etag) => return Ok(Some(etag)),
                    Put::Unsupported => *locked(&self.dialect) = Dialect::Off,
                    Put::Unmet => {}
                }
            }
            // An earlier attempt may have been carried out, and its reply lost.
            match self.read(name).await? {
                Some(now) if now.bytes == bytes => return Ok(Some(now.etag)),
                Some(now) if Some(&now.etag) != expected.as_ref() && is_ours(&now.bytes) => expected = Some(now.etag),
                now if now.as_ref().map(|now| &now.etag) != expected.as_ref() => return Ok(None),
                _ if *locked(&self.dialect) == Dialect::Off => {
                    let Put::Stored(etag) = self.to.put(name, bytes.into(), Condition::None).await? else { break };
                    // Only now is it clear that the condition was what the store objected to.
                    self.give_up_conditions("has no conditional writes");
                    return Ok(Some(etag));
                }
                _ if dialect == Dialect::Quoted && expected.is_some() => *locked(&self.dialect) = Dialect::Bare,
                // Once, the file may have come and gone between the two requests.
                _ if refusals == 0 => refusals += 1,
                _ => self.give_up_conditions("refuses conditional writes whose condition holds"),
            }
        }
        let message = format!("the store keeps refusing to write `{}`", self.to.place().join(name));
        Err(Error::new(ErrorKind::Unsupported, message, "check that the endpoint is an S3 store"))
    }
}
