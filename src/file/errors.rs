//! The errors about a file that several modules raise.

use crate::base::error::some_of;
use crate::{Error, ErrorKind};

/// The error for files that would have to be fetched while mega is offline. `missing` are their labels.
pub(crate) fn offline_error<S: AsRef<str>>(missing: impl IntoIterator<Item = S>) -> Error {
    let names = some_of(missing);
    let message = format!("mega is offline, and the cache lacks some or all of {names}");
    Error::new(ErrorKind::Offline, message, "unset MEGA_OFFLINE and run again, or `mega prefetch` the model first")
}

/// The error for a file that differs from its manifest. `how` ends the sentence, as in "in size".
pub(super) fn differs_from_manifest(label: &str, how: &str) -> Error {
    let hint = "`mega verify` names the damage; delete the file and push again, or if the change is meant, run \
                `mega manifest` and renew any signature";
    Error::new(ErrorKind::Corrupt, format!("`{label}` does not match its manifest {how}"), hint)
}
