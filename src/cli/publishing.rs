//! The commands that write and check manifests, and what they print.

use std::path::Path;

use serde_json::json;

use super::args::Push;
use super::commands::{Report, Session, counted};
use super::console::say;
use crate::base::error::{printable, size, some_of};
use crate::{PushChange, PushOptions, Result};

impl Session<'_> {
    pub fn push(mut self, arguments: &Push) -> Result<Report> {
        let options = PushOptions {
            base: arguments.base.as_ref().map(Into::into),
            dry_run: arguments.dry_run,
            delete: arguments.delete,
            force: arguments.force,
            follow_links: arguments.follow_links,
            choice: arguments.files.choice(),
        };
        let pushed = self.console.watch(self.loader.push(&arguments.folder, &arguments.destination, options))?;
        let (stats, mut text, mut unchanged) = (self.loader.stats(), String::new(), 0);
        for file in &pushed.files {
            let name = printable(&file.name);
            let mut amounts = size(file.bytes_uploaded).to_string();
            if file.bytes_reused > 0 {
                amounts += &format!(", reusing {}", size(file.bytes_reused));
            }
            match file.change {
                PushChange::Unchanged => unchanged += 1,
                PushChange::New => text += &format!("new      {name}  {amounts}\n"),
                PushChange::Replaced => text += &format!("replace  {name}  {amounts}\n"),
                PushChange::Deleted => text += &format!("delete   {name}\n"),
            }
        }
        if !pushed.left_out.is_empty() {
            let advice = if arguments.files.choice().may_remove() { "" } else { "; --all takes them too" };
            say(&format!("mega: left out {}{advice}", printable(&some_of(&pushed.left_out))));
        }
        let (sent, reused, unchanged) =
            (size(pushed.bytes_uploaded()), size(pushed.bytes_reused()), counted(unchanged, "file"));
        text += &match pushed.dry_run {
            true => format!("would send {sent} and reuse {reused}; {unchanged} unchanged\n"),
            false => format!("sent {sent} and reused {reused} in {:.2} s; {unchanged} unchanged\n", stats.seconds),
        };
        Ok(Report { json: pushed.to_json(stats), text })
    }

    pub fn manifest(mut self, source: &Path) -> Result<Report> {
        let (path, files) = self.console.watch(self.loader.write_manifest(self.common.source(source)))?;
        let text = format!("wrote {}, for {}\n", printable(&path), counted(files.len() as u64, "file"));
        Ok(Report { json: json!({"path": path, "files": files, "stats": self.loader.stats()}), text })
    }

    /// Also returns the exit status.
    pub fn verify(mut self, source: &Path) -> Result<(Report, u8)> {
        let audit = self.console.watch(self.loader.verify(self.common.source(source)))?;
        let (failure, mut text) = (audit.check().err(), String::new());
        let json = json!({
            "verified": failure.is_none(), "files": audit.files, "damaged": audit.damaged, "stats": self.loader.stats(),
        });
        for damage in &audit.damaged {
            text += &format!("{} {}\n", printable(&damage.file), damage.problem);
            text.extend(damage.tensors.iter().map(|tensor| format!("  {}\n", printable(tensor))));
        }
        if failure.is_none() {
            text += &format!("verified {}\n", counted(audit.files.len() as u64, "file"));
        }
        Ok(Report { json, text }.ending(failure))
    }
}
