//! Carries out a request, by its route.

use std::convert::Infallible;
use std::ops::Range;

use mega_remote::Slot;

use super::decode;
use super::request::RangeRequest;
use super::route::Route;
use crate::Result;
use crate::base::os;
use crate::memory::host::HUGE_PAGE;
use crate::transfer::job::Job;

/// Sends `request` and takes its reply, holding `slot` meanwhile. Returns the jobs that it could not finish: those
/// whose blocks were damaged or not to be had, or all of them if the server turns out to ignore ranges.
pub(crate) async fn send(mut request: RangeRequest, slot: Slot) -> Result<Vec<Job>> {
    match (request.route(), request.file().encoded().cloned()) {
        (Route::File, _) => {
            request.resume_begun_blocks()?;
            prefaulting(request.host_addresses(), request.fetch_from_file()).await?;
        }
        (Route::Pack, Some(encoded)) => {
            request.resume_begun_blocks()?;
            prefaulting(request.host_addresses(), decode::from_pack(&mut request, &encoded)).await?;
        }
        (Route::Patches(start), Some(encoded)) => {
            // It makes several requests, each of which waits for a slot.
            drop(slot);
            request = decode::from_patches(request, &encoded, start).await?;
        }
        // The encodings have been given up since the route was chosen.
        (_, None) => {}
    }
    Ok(request.into_unfinished())
}

/// Runs `request`, and has the kernel allocate the pages of `targets` while that waits for its reply.
///
/// Zeroing the pages of tensors is a sixth of a load's work. This yields to all other tasks before each target.
async fn prefaulting(targets: Vec<Range<usize>>, request: impl Future<Output = Result<()>>) -> Result<()> {
    let prefault = async {
        for addresses in targets.into_iter().filter(|addresses| addresses.len() >= HUGE_PAGE / 2) {
            tokio::task::yield_now().await;
            os::make_pages(addresses);
        }
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        biased;
        result = request => result,
        never = prefault => match never {},
    }
}
