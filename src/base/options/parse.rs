//! Reads the values of settings as people type them. Each parser returns `None` for text that it cannot take.

use std::time::Duration;

use crate::Error;

/// What [`parse_limit`] takes, for a hint.
pub(super) const WANTED_LIMIT: &str = "a size with its unit, such as 500GB or 1.5 TiB, or none";

/// A longer time is cut to this, which keeps deadlines from overflowing.
const TEN_YEARS: Duration = Duration::from_secs(3650 * 86_400);

/// The error for a `setting` that cannot have the value `text`. `wanted` says what it can have.
pub(crate) fn invalid_setting(setting: &str, text: &str, wanted: &str) -> Error {
    Error::argument(format!("{setting} cannot be `{}`", mega_remote::without_secrets(text)), format!("use {wanted}"))
}

/// The value among `choices` whose name is `text`, in upper or lower case.
pub(crate) fn one_of<T: Copy>(text: &str, choices: &[(T, &str)]) -> Option<T> {
    choices.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim())).map(|(value, _)| *value)
}

/// A whole number from 1 to 65536.
pub(super) fn parse_count(text: &str) -> Option<usize> {
    text.parse().ok().filter(|count| (1..=1 << 16).contains(count))
}

/// On or off, in any of the usual spellings.
pub(super) fn parse_switch(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "on" | "true" | "yes" | "y" => Some(true),
        "0" | "off" | "false" | "no" | "n" => Some(false),
        _ => None,
    }
}

/// A number of bytes, with or without a unit such as `GB` or `MiB`.
pub(crate) fn parse_size(text: &str) -> Option<u64> {
    text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64())
}

/// A size for the cache, or `u64::MAX` for `none` and `unlimited`.
pub(super) fn parse_limit(text: &str) -> Option<u64> {
    one_of(text, &[(u64::MAX, "none"), (u64::MAX, "unlimited")]).or_else(|| parse_cache_size(text))
}

/// A size for the cache. A small number with no unit is refused: it was not meant as bytes, and would empty the cache.
pub(crate) fn parse_cache_size(text: &str) -> Option<u64> {
    let lacks_unit = text.trim().parse().is_ok_and(|number: f64| number > 0.0 && number < 10_000.0);
    if lacks_unit { None } else { parse_size(text) }
}

/// A rate of at least 1000 bytes a second. The text is in bits if it says `bit`, or has a small `b` as `Mbps` and
/// `Gb/s` do.
pub(super) fn parse_rate(text: &str) -> Option<u64> {
    let text = text.trim();
    let lower = text.to_ascii_lowercase();
    let size = ["/s", "ps"].iter().find_map(|end| lower.strip_suffix(end)).unwrap_or(&lower).trim_end();
    // In text with no capitals at all, such as `20mb/s`, the small `b` means nothing.
    let has_small_b = text.ends_with("bps") || (text.ends_with("b/s") && text != lower);
    let bytes = match ["bits", "bit"].iter().find_map(|end| size.strip_suffix(end)) {
        Some(bits) => parse_size(bits)? / 8,
        None if has_small_b => parse_size(size)? / 8,
        None => parse_size(size)?,
    };
    (bytes >= 1000).then_some(bytes)
}

/// A time above zero, such as `250ms` or `2m`. A bare number is seconds.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    parse_duration_or_zero(text).filter(|duration| !duration.is_zero())
}

/// A time, which may be zero. A bare number is seconds.
pub(super) fn parse_duration_or_zero(text: &str) -> Option<Duration> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok()?,
    };
    Some(duration.min(TEN_YEARS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in
            [("500GB", 500_000_000_000), ("1.5 GiB", 3 << 29), ("20g", 20_000_000_000), ("64Mi", 64 << 20)]
        {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        for bad in ["1,5GB", "-1g", "lots", "1 GB free"] {
            assert_eq!(parse_size(bad), None, "{bad}");
        }
    }

    #[test]
    fn rates_are_in_bytes_unless_they_say_bits() {
        for text in ["20MB", "20 MB/s", "20mb/s", "20MBps", "20m", "160Mbit/s", "160 Mbps", "160Mb/s", "0.16gbit"] {
            assert_eq!(parse_rate(text), Some(20_000_000), "{text}");
        }
        for bad in ["0", "200", "-1MB", "fast", "20MB/min", "/s"] {
            assert_eq!(parse_rate(bad), None, "{bad}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for (text, millis) in
            [("10", 10_000), ("0.5", 500), ("10 s", 10_000), ("1.5s", 1500), ("2M", 120_000), ("250ms", 250)]
        {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for bad in ["0", "-1", "nan", "inf", "1,5", "soon"] {
            assert_eq!(parse_duration(bad), None, "{bad}");
        }
    }
}
