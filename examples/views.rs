//! Views one tensor in place, from the host and from a GPU, as an engine that places weights itself would.
//!
//! ```text
//! cargo run --release --example views hf://HuggingFaceTB/SmolLM2-135M-Instruct model.norm.weight
//! ```

use mega_loader::{Device, Loader, Mapping, Options, Tensor, block_on};
use sha2::{Digest, Sha256};

#[allow(unsafe_code)]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (source, name) = std::env::args().nth(1).zip(std::env::args().nth(2)).ok_or("usage: views SOURCE TENSOR")?;
    let show = |view: &str, bytes: &[u8]| println!("{view} {}", hex::encode(Sha256::digest(bytes)));

    let model = block_on(Loader::new(Options::from_env()?)?.open(&source))?;
    let mut mapping = block_on(model.map())?;
    // SAFETY: this program is run on a model that nothing writes to. One from a store needs no such promise.
    unsafe { mapping.assume_unchanging() };
    let location = mapping.locate(&name)?;
    show("host", mapping.host(location)?);

    // An engine would hand the view's addresses to a kernel. Here the GPU copies from them.
    let view = mapping.device(location, Device::Cuda(0))?;
    // SAFETY: the view covers the tensor's bytes and is kept alive as their owner. They are only read.
    let on_gpu =
        unsafe { Tensor::from_raw(model.tensor(&name)?.clone(), Device::Cuda(0), view.addresses().start, view) }?;
    show("device", &on_gpu.to_vec()?);
    drop(on_gpu);

    // An engine with a format of its own gives its own list.
    let mut own = Mapping::new([("first".to_owned(), location.clone())])?;
    // SAFETY: it is the same file.
    unsafe { own.assume_unchanging() };
    show("own list", own.host(own.locate("first")?)?);

    let cost = mapping.registrations();
    println!("registered {} peak {} nanoseconds {}", cost.bytes, cost.peak_bytes, cost.time.as_nanos());
    Ok(())
}
