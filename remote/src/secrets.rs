//! Finding passwords and signatures in text that was meant as a URL, but may be too mangled to parse as one.

use std::ops::Range;

/// Parameters whose names mark a secret wherever in the text they stand.
const SIGNING_PARAMETERS: [&str; 5] =
    ["x-amz-signature", "x-amz-credential", "x-amz-security-token", "x-goog-signature", "x-goog-credential"];
/// Parameters whose names are also common words, so they count only after one of the [`SEPARATORS`].
const SECRET_WORDS: [&str; 7] =
    ["signature", "sig", "token", "access_token", "delegation", "password", "awsaccesskeyid"];
/// What can come before a parameter: the plain characters, their percent-encodings, and their escapes in HTML and JSON.
const SEPARATORS: [&str; 7] = ["?", "&", "#", "%3f", "%26", "&amp;", "\\u0026"];

/// `text` without `user:password@`, and cut off before a query that has a signature or a token.
pub fn without_secrets(text: &str) -> String {
    let mut text = text.to_owned();
    if let Some(login) = find_login(&text) {
        text.replace_range(login, "");
    }
    if let Some(start) = find_signed_query(&text) {
        text.replace_range(start.., "?...");
    }
    text
}

/// Finds `user:password@` in `text`. A password may have any character in it, so it reaches to the last `@`.
fn find_login(text: &str) -> Option<Range<usize>> {
    let at = text.rfind('@')?;
    let after_scheme = [":/", "//"].iter().filter_map(|mark| text[..at].find(mark)).min().map(|mark| mark + 1);
    let is_web = text.to_ascii_lowercase().starts_with("http");
    [0].into_iter().chain(after_scheme).find_map(|start| {
        let login = text[start..at].trim_start_matches('/');
        let first_part = login.split('/').next().unwrap_or_default();
        let is_login = match first_part.rsplit_once(':') {
            // Digits before a slash are a port, and the `@` is then in the path.
            Some((_, end)) => first_part == login || !end.bytes().all(|byte| byte.is_ascii_digit()),
            // Over HTTP, a token may stand in the user's place.
            None => first_part == login && start > 0 && is_web,
        };
        is_login.then(|| at - login.len()..at + 1)
    })
}

/// Finds the start of the query in `text`, if it has a secret parameter. Its `?` may have been lost or encoded.
pub(crate) fn find_signed_query(text: &str) -> Option<usize> {
    let text = text.to_ascii_lowercase();
    let find = |name: &str| ["=", "%3d"].iter().filter_map(|equals| text.find(&format!("{name}{equals}"))).min();
    let words = SECRET_WORDS.iter().flat_map(|word| SEPARATORS.map(|separator| format!("{separator}{word}")));
    let secret = SIGNING_PARAMETERS.map(String::from).into_iter().chain(words).filter_map(|name| find(&name)).min()?;
    Some(SEPARATORS.iter().filter_map(|separator| text.find(separator)).fold(secret, usize::min))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_removed() {
        for (text, shown) in [
            ("https//ann:p@ss/w?rd@host/m", "https//host/m"),
            ("ann:wo//rd@host/m", "host/m"),
            ("https:ann:1234@host/m", "host/m"),
            ("/home/ann/https:/ann:word@host/m", "/home/ann/https:/host/m"),
            ("https//token@host/m", "https//host/m"),
            ("s3://b/m?versionId=1&X-Amz-Signature=a/b", "s3://b/m?..."),
            ("host/m%3Fsv%3D1%26sig%3Da", "host/m?..."),
            ("host/m&Expires=1&amp;Signature=a", "host/m?..."),
        ] {
            assert_eq!(without_secrets(text), shown);
        }
    }

    #[test]
    fn other_names_stay() {
        for text in ["hf://org/name@v1", "http://host:9000/a@b", "webhdfs://ann@host/m", "s3://b/what?", "/m/sig=1/a@b"]
        {
            assert_eq!(without_secrets(text), text);
        }
    }
}
