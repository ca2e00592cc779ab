//! GPU memory for tensors.
//!
//! Each tensor has an allocation of its own, so that it is freed when it is dropped. But the driver rounds one above
//! 1 MiB up to a multiple of 2 MiB, which for thousands of 3 MiB experts is a third more than the model. So once that
//! loss has used up an allowance, neighbours share a slab, which is freed with the last of them.
#![allow(unsafe_code)]

use std::sync::Arc;

use mega_drivers::cuda::DeviceMemory;

use super::region::Memory;
use crate::Result;

const PAGE: u64 = 2 << 20;
const ALIGNMENT: u64 = 256;

fn loss(size: u64) -> u64 {
    if size > PAGE / 2 { size.next_multiple_of(PAGE) - size } else { 0 }
}

/// Which of `sizes` go together. A slab is closed as soon as its rounding is under 1/64 of it.
fn group(sizes: &[u64], mut allowance: u64) -> Vec<Vec<usize>> {
    let (mut slabs, mut open, mut filled) = (Vec::new(), Vec::new(), 0);
    for (place, size) in sizes.iter().copied().enumerate() {
        if let Some(left) = allowance.checked_sub(loss(size)) {
            allowance = left;
            slabs.push(vec![place]);
        } else {
            open.push(place);
            filled += size.next_multiple_of(ALIGNMENT);
            if loss(filled) <= filled / 64 {
                slabs.push(std::mem::take(&mut open));
                filled = 0;
            }
        }
    }
    slabs.extend(Some(open).filter(|open| !open.is_empty()));
    slabs
}

pub(crate) fn allocate(
    sizes: &[u64],
    allowance: u64,
    get: impl Fn(usize) -> mega_drivers::Result<DeviceMemory>,
) -> Result<Vec<Memory>> {
    let mut memories = Vec::new();
    for places in group(sizes, allowance) {
        if let [place] = places[..] {
            memories.push((place, get(sizes[place] as usize)?));
            continue;
        }
        let room = |place: &usize| sizes[*place].next_multiple_of(ALIGNMENT);
        let slab = Arc::new(get(places.iter().map(room).sum::<u64>() as usize)?);
        let (gpu, mut address) = (slab.all().gpu(), slab.all().addresses().start);
        for place in places {
            // SAFETY: the part is inside the slab, which its owner keeps.
            let part = unsafe { DeviceMemory::foreign(gpu, address, sizes[place] as usize, Box::new(slab.clone())) };
            memories.push((place, part));
            address += room(&place);
        }
    }
    memories.sort_by_key(|(place, _)| *place);
    Ok(memories.into_iter().map(|(_, memory)| Memory::Gpu(memory)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_share_only_past_the_allowance_and_only_as_far_as_needed() {
        const MIB: u64 = 1 << 20;
        let sizes = [3 * MIB, 3 * MIB, 100, 3 * MIB, 4 * MIB, 3 * MIB, 3 * MIB];
        assert_eq!(group(&sizes, 2 * MIB), [vec![0], vec![1], vec![2], vec![4], vec![3, 5], vec![6]]);
        assert_eq!(group(&sizes, 5 * MIB).len(), sizes.len());
    }
}
