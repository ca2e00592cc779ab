//! The table of settings: each one's key in the configuration file, its variable, and how its text is read.

use std::path::{Path, PathBuf};

use super::fields::Options;
use super::modes::{BACKEND_NAMES, Backend};
use super::parse::{
    WANTED_LIMIT, one_of, parse_count, parse_duration, parse_duration_or_zero, parse_limit, parse_size, parse_switch,
};
use crate::{GdsCompat, GdsEngine};

pub(super) struct Setting {
    /// Its key in the configuration file: `section.key`, or a key at the top level.
    pub key: &'static str,
    /// The environment variable that overrides the key, if there is one.
    pub variable: Option<&'static str>,
    /// What values it takes, for a hint.
    pub wanted: &'static str,
    /// Parses a value and stores it in the options. Returns `None` if the value is not valid.
    pub apply: fn(&mut Options, &str) -> Option<()>,
}

/// Defines `SETTINGS` from rows of the form `"key" "VARIABLE", wanted, |options, text| action;`. The variable is
/// optional, and `?` in the action refuses the value.
macro_rules! settings {
    ($($key:literal $($variable:literal)?, $wanted:expr, |$options:pat_param, $text:ident| $apply:expr;)*) => {
        /// In the order in which they are applied, so where two set the same field, the later wins.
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
const DURATION: &str = "a time above zero, such as 30, 30s or 2m";
const ENGINES: [(GdsEngine, &str); 2] = [(GdsEngine::Mt, "mt"), (GdsEngine::Batch, "batch")];

settings! {
    // These two are how megatensors chooses a backend.
    "base.copier_type", "gds or nogds", |o, text| if !text.eq_ignore_ascii_case("gds") { o.backend = Backend::NoGds };
    "loader", "base or 3fs", |o, text| o.backend = one_of(text, &[(o.backend, "base"), (Backend::ThreeFs, "3fs")])?;
    "backend" "MEGA_BACKEND", BACKEND_NAMES, |o, text| o.backend = text.parse().ok()?;
    "cache_dir", "a path", |o, text| o.cache_dir = Some(path_in_file(o, text));
    "cache_limit" "MEGA_CACHE_LIMIT", WANTED_LIMIT, |o, text| o.cache_limit = Some(parse_limit(text)?);
    "cache_public" "MEGA_CACHE_PUBLIC", SWITCH, |o, text| o.cache_public = parse_switch(text)?;
    "cache_local" "MEGA_CACHE_LOCAL", SWITCH, |o, text| o.cache_local = parse_switch(text)?;
    "offline" "MEGA_OFFLINE", SWITCH, |o, text| o.offline = parse_switch(text)?;
    "no_stale" "MEGA_NO_STALE", SWITCH, |o, text| o.no_stale = parse_switch(text)?;
    "anonymous" "MEGA_ANONYMOUS", SWITCH, |o, text| o.anonymous = parse_switch(text)?;
    "signed_by", "the path of a PEM file that can be read", |o, text| o.set_signed_by(&path_in_file(o, text)).ok()?;
    "requester_pays" "MEGA_REQUESTER_PAYS", SWITCH, |o, text| o.requester_pays = parse_switch(text)?;
    "direct_io" "MEGA_DIRECT_IO", "auto, on or off", |o, text| o.direct_io = text.parse().ok()?;
    "concurrency" "MEGA_CONCURRENCY", COUNT, |o, text| o.concurrency = Some(parse_count(text)?);
    "memory_budget" "MEGA_MEMORY_BUDGET", SIZE, |o, text| o.memory_budget = Some(parse_size(text)?);
    "stall_timeout" "MEGA_STALL_TIMEOUT", DURATION, |o, text| o.stall_timeout = parse_duration(text)?;
    "retry_timeout" "MEGA_RETRY_TIMEOUT", DURATION, |o, text| o.retry_timeout = Some(parse_duration(text)?);
    "settle_time" "MEGA_SETTLE_TIME", "a time such as 0, 30, 30s or 2m", |o, text| o.settle_time = parse_duration_or_zero(text)?;
    "framework", "pytorch, numpy, jax or paddle", |o, text| o.tuning.framework = Some(text.into());

    // These are checked together, when S3 is first used.
    "s3.sse" "MEGA_S3_SSE", "AES256, aws:kms or aws:kms:dsse", |o, text| o.s3.sse = Some(text.into());
    "s3.sse_kms_key_id" "MEGA_S3_SSE_KMS_KEY_ID", "a key's id, ARN or alias", |o, text| o.s3.sse_kms_key_id = Some(text.into());
    "s3.acl" "MEGA_S3_ACL", "a canned ACL", |o, text| o.s3.acl = Some(text.into());

    "debug.debug_log", SWITCH, |o, text| o.tuning.debug_log = parse_switch(text)?;
    "debug.set_numa", SWITCH, |o, text| o.tuning.set_numa = parse_switch(text)?;
    // This one and `max_concurrent_producers` are checked, for the sake of files from megatensors, and have no effect.
    "debug.disable_cache", SWITCH, |_, text| parse_switch(text)?;
    "parallel.queue_size", "a whole number from -1 to 64", |o, text| {
        let size: i64 = text.parse().ok().filter(|size| (-1..=64).contains(size))?;
        o.tuning.read_ahead = (size + 1) as usize
    };
    "parallel.use_pipeline", SWITCH, |o, text| if !parse_switch(text)? { o.tuning.read_ahead = 0 };
    "parallel.max_concurrent_producers", "1", |_, text| parse_count(text).filter(|count| *count == 1)?;
    "parallel.use_tqdm_on_load", SWITCH, |o, text| o.tuning.show_progress = parse_switch(text)?;
    "base.bbuf_size_kb", "a whole number of KiB", |o, text| {
        o.tuning.bounce_size = u64::from(text.parse::<std::num::NonZeroU32>().ok()?.get()) << 10
    };
    "base.max_threads", COUNT, |o, text| {
        let count = parse_count(text)?;
        o.tuning.max_threads = Some(count);
        o.gds.thread_count = count
    };

    "gds.engine" "MEGA_GDS_ENGINE", "mt or batch", |o, text| o.gds.engine = one_of(text, &ENGINES)?;
    "gds.compat" "MEGA_GDS_COMPAT", "auto, on or off", |o, text| {
        o.gds.compat = match parse_switch(text) {
            Some(true) => GdsCompat::On,
            Some(false) => GdsCompat::Off,
            None => one_of(text, &[(GdsCompat::Auto, "auto")])?,
        }
    };
    "gds.thread_count", COUNT, |o, text| o.gds.thread_count = parse_count(text)?;
    "gds.batch_pool_size", COUNT, |o, text| o.gds.batch_pool_size = parse_count(text)?;
    "gds.batch_limit", COUNT, |o, text| o.gds.batch_limit = parse_count(text)?;
    "gds.max_request_size", "a size of 4KiB or more", |o, text| o.gds.max_request_size = parse_size(text).filter(|size| *size >= 4096)?;

    "3fs.mount_point", "a path", |o, text| o.tuning.usrbio_mount = Some(path_in_file(o, text));
    "3fs.entries", COUNT, |o, text| o.tuning.usrbio.entries = parse_count(text)?;
    "3fs.io_depth", "a whole number", |o, text| o.tuning.usrbio.io_depth = text.parse().ok()?;
    "3fs.buffer_size", "a size of 4KiB or more", |o, text| o.tuning.usrbio.buffer_size = parse_size(text).filter(|size| *size >= 4096)?;
}

/// A path that the configuration file gives. A relative one counts from that file's folder.
fn path_in_file(options: &Options, text: &str) -> PathBuf {
    let path = Path::new(text);
    match options.tuning.file.as_deref().and_then(Path::parent) {
        Some(folder) if !path.starts_with("~") => folder.join(path),
        _ => path.into(),
    }
}
