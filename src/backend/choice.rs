//! Which backend should read a file, and why. It only decides: starting the backend may still fail.

use crate::{Backend, DirectIo, GdsCompat, Options};

/// The reason that is reported for a backend that the options name.
pub(crate) const ASKED_FOR: &str = "asked for";

/// The backend for a file, which is never `auto` or `unified`, and the reason to report for it.
///
/// The questions about the file are asked only if they matter, since each takes system calls.
pub(super) fn preferred_backend(
    options: &Options,
    is_for_gpu: bool,
    is_on_3fs: impl FnOnce() -> bool,
    is_in_page_cache: impl FnOnce() -> bool,
    has_other_readers: impl FnOnce() -> bool,
) -> (Backend, &'static str) {
    match options.backend {
        Backend::Auto => {}
        // `unified` changes how memory is allocated, not how it is filled.
        Backend::Unified => return (Backend::NoGds, ASKED_FOR),
        named => return (named, ASKED_FOR),
    }
    if is_on_3fs() {
        (Backend::ThreeFs, "on a 3FS mount")
    } else if !is_for_gpu {
        (Backend::NoGds, "the fastest way to host memory")
    } else if !allows_gds(options) {
        (Backend::NoGds, "the settings rule GDS out")
    } else if options.direct_io == DirectIo::Auto && is_in_page_cache() {
        (Backend::NoGds, "in the page cache")
    } else if options.direct_io == DirectIo::Auto && has_other_readers() {
        (Backend::NoGds, "other loaders are reading it too")
    } else {
        (Backend::Gds, "not in the page cache")
    }
}

/// Whether the options leave cuFile its direct path, without which `auto` has no reason to use it.
pub(super) fn allows_gds(options: &Options) -> bool {
    options.direct_io != DirectIo::Off && options.gds.compat != GdsCompat::On
}

#[cfg(test)]
mod tests {
    use super::*;

    fn not_asked() -> bool {
        panic!("the answer does not matter, so the question should not be asked")
    }

    fn with_direct_io(direct_io: DirectIo) -> Options {
        Options { direct_io, ..Options::default() }
    }

    #[test]
    fn a_named_backend_is_used_without_a_look_at_the_file() {
        for (named, used) in
            [(Backend::Mmap, Backend::Mmap), (Backend::Gds, Backend::Gds), (Backend::Unified, Backend::NoGds)]
        {
            let options = Options { backend: named, ..Options::default() };
            assert_eq!(preferred_backend(&options, true, not_asked, not_asked, not_asked), (used, ASKED_FOR));
        }
    }

    #[test]
    fn auto_takes_3fs_on_its_mounts_and_otherwise_nogds_for_the_host() {
        let options = Options::default();
        assert_eq!(preferred_backend(&options, false, || true, not_asked, not_asked).0, Backend::ThreeFs);
        assert_eq!(preferred_backend(&options, true, || true, not_asked, not_asked).0, Backend::ThreeFs);
        assert_eq!(preferred_backend(&options, false, || false, not_asked, not_asked).0, Backend::NoGds);
    }

    #[test]
    fn auto_takes_gds_only_where_the_page_cache_would_be_bypassed() {
        let for_gpu = |options: &Options, is_cached: fn() -> bool| {
            preferred_backend(options, true, || false, is_cached, || false).0
        };
        assert_eq!(for_gpu(&Options::default(), || false), Backend::Gds);
        assert_eq!(for_gpu(&Options::default(), || true), Backend::NoGds);
        assert_eq!(for_gpu(&with_direct_io(DirectIo::On), not_asked), Backend::Gds);
        assert_eq!(for_gpu(&with_direct_io(DirectIo::Off), not_asked), Backend::NoGds);
        assert_eq!(preferred_backend(&Options::default(), true, || false, || false, || true).0, Backend::NoGds);

        let mut in_compat_mode = Options::default();
        in_compat_mode.gds.compat = GdsCompat::On;
        assert_eq!(for_gpu(&in_compat_mode, not_asked), Backend::NoGds);
    }
}
