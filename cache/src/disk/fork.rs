//! Keeps a forked child from holding its parent's locks.
//!
//! A lock lasts until every copy of its descriptor is closed, and `fork` copies them all. So each file that carries
//! locks is registered here, and a handler that runs in the child points those descriptors at `/dev/null`. The handler
//! may take no mutex and allocate nothing, hence the table of atomic bits and the bare libc calls.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

/// A bit for each registered descriptor. Descriptors past a million do not fit, and are inherited as usual.
static REGISTERED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// How many words at the start of [`REGISTERED`] have ever had a bit set.
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// A file that carries locks. In a forked child, its descriptor leads to `/dev/null`.
#[derive(Debug)]
pub(crate) struct CloseOnFork(File);

/// The index of the word in [`REGISTERED`] that has the bit of `file`, and that bit as a mask.
fn bit_of(file: &File) -> (usize, u64) {
    let number = file.as_raw_fd() as usize;
    (number / 64, 1 << (number % 64))
}

impl From<File> for CloseOnFork {
    fn from(file: File) -> Self {
        static HANDLER: Once = Once::new();
        // If the handler cannot be installed, whoever waits for an inherited lock gives up at a deadline.
        // SAFETY: the handler makes only calls that are safe after a fork.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(release_in_child)) });
        let (word, bit) = bit_of(&file);
        if let Some(bits) = REGISTERED.get(word) {
            WORDS_IN_USE.fetch_max(word + 1, SeqCst);
            bits.fetch_or(bit, SeqCst);
        }
        Self(file)
    }
}

impl Deref for CloseOnFork {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        let (word, bit) = bit_of(&self.0);
        if let Some(bits) = REGISTERED.get(word) {
            bits.fetch_and(!bit, SeqCst);
        }
    }
}

/// Points each registered descriptor at `/dev/null`. They stay open, so that their owners can still be dropped.
extern "C" fn release_in_child() {
    // SAFETY: the path ends in a zero.
    let null = unsafe { libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC) };
    if null < 0 {
        return;
    }
    for (word, bits) in REGISTERED.iter().enumerate().take(WORDS_IN_USE.load(SeqCst)) {
        let bits = bits.swap(0, SeqCst);
        for number in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| word * 64 + bit) {
            // SAFETY: a bit is set only while a `CloseOnFork` owns that descriptor, and the child has no other thread.
            unsafe { libc::dup3(null, number as libc::c_int, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: it was opened above.
    unsafe { libc::close(null) };
}
