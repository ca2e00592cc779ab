//! One check of one watched model: a prefetch, and if that brings another version, the report and the command.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use mega_cache::PreviousVersion;
use serde_json::json;

use super::on_change::run_command;
use super::state::{SharedModels, WatchedModel, is_change, needs_only_room};
use crate::base::error::printable;
use crate::base::runtime::locked;
use crate::cli::args::{Common, Prefetch};
use crate::cli::console::{Console, print_error, print_line};
use crate::cli::invocation::Invocation;
use crate::cli::model_list::ListedModel;
use crate::cli::output::print;
use crate::cli::pins::retry_evicting_others;
use crate::cli::prefetch::folder_json;
use crate::cli::sharing::warn_if_private;
use crate::cli::text::{HOW_TO_CHOOSE_FILES, print_left_out};
use crate::{ErrorKind, HeldFolder, Loader, PrefetchOptions, Result};

/// What all checks of a watch share.
pub(super) struct Watch<'a> {
    pub arguments: &'a Prefetch,
    pub common: &'a Common,
    pub models: SharedModels,
    pub interval: Duration,
    pub has_warned_of_privacy: AtomicBool,
}

impl Watch<'_> {
    /// Prefetches the model, and schedules its next check. Ends early if the model leaves the list. Fails only if it
    /// cannot print.
    pub fn check(&self, listed: &ListedModel) -> Result<()> {
        let start = |model: &mut WatchedModel| (model.loader.clone(), model.recently_verified_files(Instant::now()));
        let Some((loader, verified)) = self.with_model(listed, start) else { return Ok(()) };
        let options = PrefetchOptions {
            needs_latest: Some(false),
            verified: verified.clone(),
            previous_version: PreviousVersion::Keep,
            ..self.arguments.options()
        };
        let outcome = self.prefetch(listed, &loader, &options);
        loader.context.reporter.start_afresh();
        let folder = match outcome {
            None => return Ok(()),
            Some(Ok(folder)) => folder,
            Some(Err(error)) => {
                print_error(&error);
                self.with_model(listed, |model| model.record_failure(self.interval));
                return Ok(());
            }
        };

        let was_verified = verified.as_ref() != Some(&folder.files_key);
        // The folder is recorded before it is printed, so that whoever reads the line finds the model ready.
        let record = |model: &mut WatchedModel| model.record_success(folder.clone(), was_verified, self.interval);
        let Some(before) = self.with_model(listed, record) else { return Ok(()) };
        if is_change(before.as_ref(), &folder) {
            self.report_change(listed, &loader, before.as_ref(), &folder)?;
        }
        // The earlier folder stays held until the command has moved its users to the new one.
        self.run_owed_command(listed, &folder);
        Ok(())
    }

    /// Calls `change` on the state of the model, unless that has left the list.
    fn with_model<T>(&self, listed: &ListedModel, change: impl FnOnce(&mut WatchedModel) -> T) -> Option<T> {
        locked(&self.models).iter_mut().find(|model| model.listed == *listed).map(change)
    }

    /// `None` if the model has left the list meanwhile.
    fn prefetch(&self, listed: &ListedModel, loader: &Loader, options: &PrefetchOptions) -> Option<Result<HeldFolder>> {
        let console = Console::for_one_of_many(loader, &listed.shown());
        let mut invocation = Invocation { loader, console, common: self.common };
        let is_listed = || self.with_model(listed, |_| ()).is_some();
        let outcome = invocation.console.wait_while(is_listed, loader.hold(listed.source(), options.clone()))?;
        let lacks_room = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoSpace);
        self.with_model(listed, |model| model.lacks_room = lacks_room)?;
        match outcome {
            Err(no_room) if lacks_room && self.arguments.unpin_others && needs_only_room(&self.models) => {
                let list: Vec<_> = locked(&self.models).iter().map(|model| model.listed.clone()).collect();
                Some(retry_evicting_others(&mut invocation, listed.source(), options, &list, no_room))
            }
            outcome => Some(outcome),
        }
    }

    fn report_change(
        &self,
        listed: &ListedModel,
        loader: &Loader,
        before: Option<&HeldFolder>,
        folder: &HeldFolder,
    ) -> Result<()> {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let variant = listed.variant.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let detail = match before.map(HeldFolder::version) {
            None => String::new(),
            Some(earlier) if earlier == folder.version() => ", in another folder".into(),
            Some(earlier) => format!(", after {earlier}"),
        };
        let stale = if folder.is_stale() { " (stale)" } else { "" };
        let (source, version) = (listed.shown(), folder.version());
        print_line(&printable(&format!("mega: {time} {source}{variant} is at version {version}{stale}{detail}")));
        print_left_out(folder.left_out(), HOW_TO_CHOOSE_FILES);
        if !self.has_warned_of_privacy.swap(true, Relaxed) && !warn_if_private(loader, [folder.path()]) {
            self.has_warned_of_privacy.store(false, Relaxed);
        }
        if self.common.json {
            let line = json!({"time": time, "models": [folder_json(listed, folder)], "stats": loader.stats()});
            print(&format!("{line}\n"))
        } else {
            print(&format!("{}\n", folder.path().display()))
        }
    }

    /// Runs the command of `--on-change`, unless it has succeeded for this folder.
    fn run_owed_command(&self, listed: &ListedModel, folder: &HeldFolder) {
        let Some(command) = &self.arguments.on_change else { return };
        if self.with_model(listed, |model| model.owes_command) != Some(true) {
            return;
        }
        match run_command(command, &listed.shown(), folder) {
            Ok(()) => {
                self.with_model(listed, |model| model.owes_command = false);
            }
            Err(how) => {
                self.with_model(listed, |model| model.command_failures += 1);
                let (source, version) = (printable(&listed.shown()), folder.version());
                print_line(&format!(
                    "warning: --on-change failed for version {version} of `{source}` ({how}); \
                     it runs again at the next check"
                ));
            }
        }
    }
}
