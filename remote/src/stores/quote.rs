//! Adding a store's own message to an error. It is often all that names a missing permission or key.

use crate::error::{Error, ErrorKind, Retry};
use crate::net::refusal::Refusal;
use crate::printable::printable;
use crate::secrets::find_signed_query;

/// The most characters of a message that are shown. AWS needs about 400 to name a role, an action and a resource.
const LONGEST: usize = 600;
/// A word is hidden if it has this many bytes in a row in common with a secret, which also catches a secret that is cut
/// short or partly escaped.
const OVERLAP: usize = 12;
/// Shorter secrets are not looked for, since they would be found in ordinary words.
const SHORTEST_SECRET: usize = 6;

/// `error` with the message of `refusal`, if the failure is final. The `secrets` of the request are hidden in it.
pub(super) fn with_store_message(mut error: Error, refusal: &Refusal<'_>, secrets: &[&str]) -> Error {
    let is_wanted = error.retry == Retry::Never && error.kind != ErrorKind::NotFound;
    let Some(message) = refusal.message.as_deref().filter(|_| is_wanted) else { return error };
    let quoted = quote(message, secrets);
    let only_repeats_code = refusal.code.as_ref().is_some_and(|code| *code == quoted.replace([' ', '.'], ""));
    if !quoted.is_empty() && !only_repeats_code {
        error.message += &format!("; the store says: {quoted}");
    }
    error
}

/// The first line of `message`, safe to show. Azure's further lines are the request's id and the time.
fn quote(message: &str, secrets: &[&str]) -> String {
    let line = message.trim().lines().next().unwrap_or_default();
    let mut words = Vec::new();
    let mut length = 0;
    for word in line.split_whitespace() {
        length += word.len() + 1;
        if length > LONGEST {
            words.push("...");
            break;
        }
        let is_secret = find_signed_query(word).is_some() || secrets.iter().any(|secret| overlaps(word, secret));
        words.push(if is_secret { "[hidden]" } else { word });
    }
    printable(&words.join(" "))
}

fn overlaps(word: &str, secret: &str) -> bool {
    let size = secret.len().min(OVERLAP);
    size >= SHORTEST_SECRET
        && word.as_bytes().windows(size).any(|part| secret.as_bytes().windows(size).any(|other| other == part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_names_and_loses_its_secrets() {
        let secrets = ["FwoGZXIvYXdzEBYaDK+made/up+token", "hunter2", "s", ""];
        let denial = "User: arn:aws:sts::1:assumed-role/r/ann@example.com is not authorized to perform: kms:Decrypt";
        for (message, shown) in [
            (denial, denial),
            ("bad token 'FwoGZXIvYXdzEBYaDK%2Bma...' or key=hunter2.", "bad token [hidden] or [hidden]"),
            ("cannot read https://a/b?sv=1&sig=abc now", "cannot read [hidden] now"),
            ("No\u{1b}[2J.\nRequestId:1", "No\\u{1b}[2J."),
            (&format!("Encoded: {}", "x".repeat(LONGEST)), "Encoded: ..."),
        ] {
            assert_eq!(quote(message, &secrets), shown);
        }
    }
}
