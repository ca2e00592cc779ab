//! The hub's variables and the saved login, which are read as the hub's own client reads them.

use url::Url;

use crate::error::Result;
use crate::net::address::parse_endpoint;
use crate::settings::{Settings, variable};

/// The hub's address, or that of its mirror in `HF_ENDPOINT`.
pub(crate) fn endpoint() -> Result<Url> {
    parse_endpoint(&variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()), "HF_ENDPOINT")
}

fn is_switched_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase()))
}

/// The variable that forbids requests to the hub, if one does. Only the first that is set counts.
pub(crate) fn offline_variable() -> Option<&'static str> {
    let name = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| variable(name).is_some())?;
    is_switched_on(name).then_some(name)
}

/// Which token is sent to the hub.
#[derive(Clone)]
pub(crate) enum Login {
    None,
    /// None is looked for, because of `HF_HUB_DISABLE_IMPLICIT_TOKEN`.
    Disabled,
    FromVariable {
        token: String,
        description: &'static str,
    },
    /// The one that `hf auth login` has saved.
    Saved(String),
}

impl Login {
    pub fn find(settings: &Settings) -> Self {
        if settings.anonymous {
            return Self::None;
        }
        if is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return Self::Disabled;
        }
        let named =
            [("HF_TOKEN", "the token in HF_TOKEN"), ("HUGGING_FACE_HUB_TOKEN", "the token in HUGGING_FACE_HUB_TOKEN")];
        for (name, description) in named {
            if let Some(token) = variable(name) {
                return Self::FromVariable { token, description };
            }
        }
        saved_token().map_or(Self::None, Self::Saved)
    }

    pub fn token(&self) -> Option<&str> {
        match self {
            Self::None | Self::Disabled => None,
            Self::FromVariable { token, .. } | Self::Saved(token) => Some(token),
        }
    }

    /// Where the token comes from, for messages.
    pub fn describe(&self) -> &'static str {
        match self {
            Self::None => "no token",
            Self::Disabled => "no token, since HF_HUB_DISABLE_IMPLICIT_TOKEN is set",
            Self::FromVariable { description, .. } => description,
            Self::Saved(_) => "the saved login",
        }
    }
}

fn saved_token() -> Option<String> {
    let caches = || variable("XDG_CACHE_HOME").unwrap_or_else(|| "~/.cache".into());
    let home = || variable("HF_HOME").unwrap_or_else(|| caches() + "/huggingface");
    let path = variable("HF_TOKEN_PATH").unwrap_or_else(|| home() + "/token");
    let path = expand_variables(&path, |name| std::env::var(name).ok());
    let saved = match path.strip_prefix("~/") {
        Some(below_home) => std::fs::read_to_string(std::env::home_dir()?.join(below_home.trim_start_matches('/'))),
        None => std::fs::read_to_string(path),
    };
    let saved = saved.ok()?;
    let token = saved.trim_start_matches('\u{feff}').trim();
    (!token.is_empty()).then(|| token.into())
}

/// Replaces each `$NAME` and `${NAME}` in `text` for which `look_up` has a value, as Python's `expandvars` does.
fn expand_variables(text: &str, look_up: impl Fn(&str) -> Option<String>) -> String {
    let mut parts = text.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let in_braces = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let word_end = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len());
        let (name, rest) = in_braces.unwrap_or(part.split_at(word_end));
        match look_up(name) {
            Some(value) => expanded += &format!("{value}{rest}"),
            None => expanded += &format!("${part}"),
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_that_are_set_are_expanded_once() {
        let expand = |text| expand_variables(text, |name| (name == "A_1").then(|| "/$A_1".into()));
        assert_eq!(expand("$A_1/x${A_1}y"), "/$A_1/x/$A_1y");
        assert_eq!(expand("/é$A_12/${B}/$/${A_1"), "/é$A_12/${B}/$/${A_1");
    }
}
