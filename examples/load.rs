//! Loads a model, and then streams it again from the cache.
//!
//! ```text
//! cargo run --release --example load hf://HuggingFaceTB/SmolLM2-135M-Instruct
//! ```

use mega_loader::{Loader, Options, ReadOptions, block_on};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let source = std::env::args().nth(1).ok_or("usage: load SOURCE")?;
    let loader = Loader::new(Options::from_env()?)?;

    // The futures run on any executor. `block_on` is for programs that have none.
    let loaded = block_on(loader.load(&source, ReadOptions::default()))?;
    let bytes: usize = loaded.tensors.iter().filter_map(|tensor| tensor.bytes()).map(<[u8]>::len).sum();
    println!("{} tensors, {bytes} bytes, verified: {}", loaded.tensors.len(), loaded.verified);

    let model = block_on(loader.open(&source))?;
    let names: Vec<_> = model.tensors().take(3).map(|info| &info.name).collect();
    let mut stream = model.stream(&names, ReadOptions::default())?;
    while let Some(tensor) = block_on(stream.next()).transpose()? {
        println!("{} {} {:?}", tensor.info().name, tensor.info().dtype, tensor.info().shape);
    }
    println!("{:?}", loader.stats());
    Ok(())
}
