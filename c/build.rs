//! Names the library, so that a program that is linked with it does not record the path that it had.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmega.so");
}
