//! libmega: the C interface. `scripts/make-header` makes `include/mega.h` from these modules and their comments.
//!
//! Each function checks its pointers for NULL, does its work inside [`error::catching`], and leaves the rest to
//! `mega_loader`. All of them trust their caller for what the top of the header says, which is in `cbindgen.toml`.
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod arguments;
mod error;
mod file;
mod folder;
mod loader;
mod memory;
mod model;
mod view;
