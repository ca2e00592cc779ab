//! A list of sources that make up one model. Each may be whole and confirmed, and yet of another version than the rest,
//! so the cache also remembers which versions have been confirmed together.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::{Belonging, Key};

use super::Need;
use super::pin::Pinned;
use super::record::version_key;
use super::source::Place;
use crate::context::Context;
use crate::{Error, ErrorKind, Result};

pub(super) struct Company {
    context: Arc<Context>,
    /// Names the versions together.
    key: Key,
    is_recorded: AtomicBool,
}

/// All companies are recorded under this source. A record says nothing but that it exists.
fn records() -> Key {
    Key::of(["lists"])
}

fn key_of(pins: &[Pinned]) -> Key {
    version_key(&Vec::from_iter(pins.iter().flat_map(|pin| pin.files.needed(Need::Weights))))
}

impl Company {
    /// `None` for a single source. Unless `pins` are known to belong together, each is made to look at its source again.
    pub fn of(context: &Arc<Context>, pins: &mut [Pinned]) -> Result<Option<Self>> {
        if pins.len() < 2 {
            return Ok(None);
        }
        check_commits(pins)?;
        let is_recorded = Self::is_recorded(context, pins);
        for pin in pins.iter_mut().filter(|_| !is_recorded) {
            if pin.recalled {
                let kind = if context.options.offline { ErrorKind::Offline } else { ErrorKind::Unreachable };
                let message = format!(
                    "`{}` cannot be checked, and its cached version has never been loaded with the rest of this list",
                    pin.files.shards[0].label
                );
                return Err(Error::new(kind, message, "run again with the store, or name the model's folder"));
            }
            pin.doubt();
        }
        Ok(Some(Self { context: context.clone(), key: key_of(pins), is_recorded: is_recorded.into() }))
    }

    /// Whether these versions have been confirmed together. Local files need no record.
    pub fn is_recorded(context: &Context, pins: &[Pinned]) -> bool {
        pins.iter().all(|pin| matches!(pin.files.folder, Place::Local(_)))
            || context.cache.record(&records(), &key_of(pins)).is_some()
    }

    /// Call this when every pin has been confirmed.
    pub async fn confirm(&self, pins: &[Pinned]) {
        if !self.is_recorded.swap(true, Relaxed) {
            for pin in pins {
                pin.attach(Belonging::record(&records(), &self.key)).await;
            }
            // Without it, the list is only refused offline.
            let _ = self.context.cache.put_record(&records(), &self.key, b"{}", false);
        }
    }
}

/// Each `hf://` source resolves its revision for itself, and a commit may come between two of them.
fn check_commits(pins: &[Pinned]) -> Result<()> {
    let mut commits = HashMap::new();
    for files in pins.iter().filter(|pin| !pin.recalled).map(|pin| &pin.files) {
        if let (Place::Remote(folder), Some(commit)) = (&files.folder, files.commit())
            && commits.insert(folder.identity(), commit).is_some_and(|earlier| earlier != commit)
        {
            return Err(Error::changed(&folder.to_string()));
        }
    }
    Ok(())
}
