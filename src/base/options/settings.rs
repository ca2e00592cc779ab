//! Every setting: its key in the configuration file, its variable, and how its text is read.

use std::time::Duration;

use super::{BACKEND_NAMES, Options, expected};
use crate::{Backend, GdsCompat, GdsEngine, Result};

pub(super) struct Setting {
    /// `section.key`, or a key at the top level.
    pub key: &'static str,
    variable: Option<&'static str>,
    pub wanted: &'static str,
    pub apply: fn(&mut Options, &str) -> Option<()>,
}

macro_rules! settings {
    ($($key:literal $($variable:literal)?, $wanted:expr, |$options:pat_param, $text:ident| $apply:expr;)*) => {
        /// Where two set the same thing, the later wins.
        pub(super) const SETTINGS: &[Setting] = &[$(Setting {
            key: $key,
            variable: [$(Some($variable),)? None][0],
            wanted: $wanted,
            apply: |$options, $text| {
                $apply;
                Some(())
            },
        }),*];
    };
}

const SWITCH: &str = "true or false (or 1, 0, on, off)";
const COUNT: &str = "a whole number from 1 to 65536";
const SIZE: &str = "a size such as 16MiB or 1.5g";
pub(super) const LIMIT: &str = "a size with its unit, such as 500GB or 1.5 TiB, or none";
const SPAN: &str = "a time above zero, such as 30, 30s or 2m";
const ENGINES: [(GdsEngine, &str); 2] = [(GdsEngine::Mt, "mt"), (GdsEngine::Batch, "batch")];

settings! {
    "base.copier_type", "gds or nogds", |o, text| if !text.eq_ignore_ascii_case("gds") { o.backend = Backend::NoGds };
    "loader", "base or 3fs", |o, text| o.backend = one_of(text, &[(o.backend, "base"), (Backend::ThreeFs, "3fs")])?;
    "backend" "MEGA_BACKEND", BACKEND_NAMES, |o, text| o.backend = text.parse().ok()?;
    "cache_dir", "a path", |o, text| o.cache_dir = Some(super::file::beside(o, text));
    "cache_limit" "MEGA_CACHE_LIMIT", LIMIT, |o, text| o.cache_limit = Some(parse_limit(text)?);
    "cache_public" "MEGA_CACHE_PUBLIC", SWITCH, |o, text| o.cache_public = parse_switch(text)?;
    "cache_local" "MEGA_CACHE_LOCAL", SWITCH, |o, text| o.cache_local = parse_switch(text)?;
    "offline" "MEGA_OFFLINE", SWITCH, |o, text| o.offline = parse_switch(text)?;
    "no_stale" "MEGA_NO_STALE", SWITCH, |o, text| o.no_stale = parse_switch(text)?;
    "requester_pays" "MEGA_REQUESTER_PAYS", SWITCH, |o, text| o.requester_pays = parse_switch(text)?;
    "direct_io" "MEGA_DIRECT_IO", "auto, on or off", |o, text| o.direct_io = text.parse().ok()?;
    "concurrency" "MEGA_CONCURRENCY", COUNT, |o, text| o.concurrency = Some(parse_count(text)?);
    "memory_budget" "MEGA_MEMORY_BUDGET", SIZE, |o, text| o.memory_budget = Some(parse_size(text)?);
    "stall_timeout" "MEGA_STALL_TIMEOUT", SPAN, |o, text| o.stall_timeout = parse_duration(text)?;
    "retry_timeout" "MEGA_RETRY_TIMEOUT", SPAN, |o, text| o.retry_timeout = Some(parse_duration(text)?);
    "settle_time" "MEGA_SETTLE_TIME", "a time such as 0, 30, 30s or 2m", |o, text| o.settle_time = parse_duration_or_zero(text)?;
    "framework", "pytorch, numpy, jax or paddle", |o, text| o.tuning.framework = Some(text.into());

    "debug.debug_log", SWITCH, |o, text| o.tuning.debug_log = parse_switch(text)?;
    "debug.set_numa", SWITCH, |o, text| o.tuning.set_numa = parse_switch(text)?;
    "debug.disable_cache", SWITCH, |_, text| parse_switch(text)?;
    "parallel.queue_size", "a whole number from -1 to 64", |o, text| {
        o.tuning.read_ahead = text.parse().ok().filter(|size| (-1..=64).contains(size)).map(|size: i64| size + 1)? as usize
    };
    "parallel.use_pipeline", SWITCH, |o, text| if !parse_switch(text)? { o.tuning.read_ahead = 0 };
    "parallel.max_concurrent_producers", "1", |_, text| parse_count(text).filter(|count| *count == 1)?;
    "parallel.use_tqdm_on_load", SWITCH, |o, text| o.tuning.show_progress = parse_switch(text)?;
    "base.bbuf_size_kb", "a whole number of KiB", |o, text| {
        o.tuning.bounce_size = u64::from(text.parse::<std::num::NonZeroU32>().ok()?.get()) << 10
    };
    "base.max_threads", COUNT, |o, text| (o.tuning.max_threads, o.gds.thread_count) = (parse_count(text), parse_count(text)?);

    "gds.engine" "MEGA_GDS_ENGINE", "mt or batch", |o, text| o.gds.engine = one_of(text, &ENGINES)?;
    "gds.compat" "MEGA_GDS_COMPAT", "auto, on or off", |o, text| {
        let switched = parse_switch(text).map(|on| if on { GdsCompat::On } else { GdsCompat::Off });
        o.gds.compat = switched.or(one_of(text, &[(GdsCompat::Auto, "auto")]))?
    };
    "gds.thread_count", COUNT, |o, text| o.gds.thread_count = parse_count(text)?;
    "gds.batch_pool_size", COUNT, |o, text| o.gds.batch_pool_size = parse_count(text)?;
    "gds.batch_limit", COUNT, |o, text| o.gds.batch_limit = parse_count(text)?;
    "gds.max_request_size", "a size of 4KiB or more", |o, text| o.gds.max_request_size = parse_size(text).filter(|size| *size >= 4096)?;

    "3fs.mount_point", "a path", |o, text| o.tuning.usrbio_mount = Some(super::file::beside(o, text));
    "3fs.entries", COUNT, |o, text| o.tuning.usrbio.entries = parse_count(text)?;
    "3fs.io_depth", "a whole number", |o, text| o.tuning.usrbio.io_depth = text.parse().ok()?;
    "3fs.buffer_size", "a size of 4KiB or more", |o, text| o.tuning.usrbio.buffer_size = parse_size(text).filter(|size| *size >= 4096)?;
}

/// A blank variable counts as unset.
pub(super) fn apply_variables(options: &mut Options) -> Result<()> {
    // A path need not be text.
    let cache_dir = std::env::var_os("MEGA_CACHE_DIR").filter(|path| !path.to_string_lossy().trim().is_empty());
    options.cache_dir = cache_dir.map(Into::into).or(options.cache_dir.take());
    for (name, setting) in SETTINGS.iter().filter_map(|setting| Some((setting.variable?, setting))) {
        match std::env::var_os(name).unwrap_or_default().to_string_lossy().trim() {
            "" => {}
            text => (setting.apply)(options, text).ok_or_else(|| expected(name, text, setting.wanted))?,
        }
    }
    Ok(())
}

pub(crate) fn one_of<T: Copy>(text: &str, choices: &[(T, &str)]) -> Option<T> {
    choices.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim())).map(|(value, _)| *value)
}

fn parse_count(text: &str) -> Option<usize> {
    text.parse().ok().filter(|count| (1..=1 << 16).contains(count))
}

pub(super) fn parse_switch(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "on" | "true" | "yes" | "y" => Some(true),
        "0" | "off" | "false" | "no" | "n" => Some(false),
        _ => None,
    }
}

pub(crate) fn parse_size(text: &str) -> Option<u64> {
    text.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64())
}

pub(super) fn parse_limit(text: &str) -> Option<u64> {
    one_of(text, &[(u64::MAX, "none"), (u64::MAX, "unlimited")]).or_else(|| parse_cache_size(text))
}

/// A small number with no unit was not meant as bytes, and would empty the cache.
pub(crate) fn parse_cache_size(text: &str) -> Option<u64> {
    parse_size(text).filter(|_| !text.trim().parse().is_ok_and(|bare: f64| bare > 0.0 && bare < 10_000.0))
}

/// Bytes a second. It is in bits where it says so, or has a small `b` as in `Mbps` and `Gb/s`.
pub(super) fn parse_rate(text: &str) -> Option<u64> {
    let (text, lower) = (text.trim(), text.trim().to_ascii_lowercase());
    let size = ["/s", "ps"].iter().find_map(|end| lower.strip_suffix(end)).unwrap_or(&lower).trim_end();
    let has_small_b = text.ends_with("bps") || text.ends_with("b/s") && text != lower;
    let bits = ["bits", "bit"].iter().find_map(|end| size.strip_suffix(end)).or(has_small_b.then_some(size));
    bits.map_or_else(|| parse_size(size), |bits| Some(parse_size(bits)? / 8)).filter(|rate| *rate >= 1000)
}

pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    parse_duration_or_zero(text).filter(|span| !span.is_zero())
}

/// A bare number is seconds. Anything over ten years counts as that, which keeps deadlines from overflowing.
fn parse_duration_or_zero(text: &str) -> Option<Duration> {
    let span = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    span.map(|span| span.min(Duration::from_secs(3650 * 86_400)))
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
