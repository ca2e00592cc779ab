//! GPU memory for tensors.
//!
//! As far as possible, each tensor has an allocation of its own, so that it is freed when it is dropped. But the driver
//! rounds an allocation above 1 MiB up to a multiple of 2 MiB, which for thousands of 3 MiB experts wastes a third of
//! the model's size. So once the waste has reached a limit, neighbouring tensors share an allocation, which is freed
//! with the last of them. Small tensors always do: the driver would put them in one page anyway, and each of its calls
//! is slow enough to matter for tens of thousands.
#![allow(unsafe_code)]

use std::sync::Arc;

use mega_drivers::cuda::DeviceMemory;

use super::region::Memory;
use crate::Result;

/// What the driver rounds a large allocation up to.
const GPU_PAGE: u64 = 2 << 20;
/// The alignment of each tensor in a shared allocation.
const ALIGNMENT: u64 = 256;

/// The bytes that rounding wastes in an allocation of `size`.
fn waste(size: u64) -> u64 {
    if size > GPU_PAGE / 2 { size.next_multiple_of(GPU_PAGE) - size } else { 0 }
}

/// Divides the indices of `sizes` into groups, each of which gets one allocation.
///
/// Small tensors fill a page together. A large one is alone while its waste fits in what is left of `allowed_waste`.
/// Otherwise it joins a group, which is closed as soon as its own waste is at most 1/64 of its size.
fn group(sizes: &[u64], mut allowed_waste: u64) -> Vec<Vec<usize>> {
    let mut groups = Vec::new();
    let mut open_group = Vec::new();
    let mut open_size = 0;
    let mut page = Vec::new();
    let mut page_size = 0;
    for (index, &size) in sizes.iter().enumerate() {
        if (1..=GPU_PAGE / 2).contains(&size) {
            if page_size + size > GPU_PAGE {
                groups.push(std::mem::take(&mut page));
                page_size = 0;
            }
            page.push(index);
            page_size += size.next_multiple_of(ALIGNMENT);
            continue;
        }
        if waste(size) <= allowed_waste {
            allowed_waste -= waste(size);
            groups.push(vec![index]);
            continue;
        }
        open_group.push(index);
        open_size += size.next_multiple_of(ALIGNMENT);
        if waste(open_size) <= open_size / 64 {
            groups.push(std::mem::take(&mut open_group));
            open_size = 0;
        }
    }
    groups.extend([open_group, page].into_iter().filter(|group| !group.is_empty()));
    groups
}

/// Memory for tensors of these `sizes`, in their order. `allocator` makes one allocation of the length that it is
/// given.
pub(crate) fn allocate(
    sizes: &[u64],
    allowed_waste: u64,
    allocator: impl Fn(usize) -> mega_drivers::Result<DeviceMemory>,
) -> Result<Vec<Memory>> {
    let aligned_size = |index: usize| sizes[index].next_multiple_of(ALIGNMENT);
    let mut memories = Vec::new();
    for indices in group(sizes, allowed_waste) {
        if let [index] = indices[..] {
            memories.push((index, allocator(sizes[index] as usize)?));
            continue;
        }
        let shared_size: u64 = indices.iter().copied().map(aligned_size).sum();
        let shared = Arc::new(allocator(shared_size as usize)?);
        let gpu = shared.all().gpu();
        let mut address = shared.all().addresses().start;
        for index in indices {
            // SAFETY: the part lies inside the shared allocation, which it keeps alive, and overlaps no other part.
            let part = unsafe { DeviceMemory::foreign(gpu, address, sizes[index] as usize, Box::new(shared.clone())) };
            memories.push((index, part));
            address += aligned_size(index);
        }
    }
    memories.sort_by_key(|(index, _)| *index);
    Ok(memories.into_iter().map(|(_, memory)| Memory::Gpu(memory)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_share_only_past_the_allowance_and_only_as_far_as_needed() {
        const MIB: u64 = 1 << 20;
        let sizes = [3 * MIB, 3 * MIB, 100, 3 * MIB, 4 * MIB, 3 * MIB, 3 * MIB];
        assert_eq!(group(&sizes, 2 * MIB), [vec![0], vec![1], vec![4], vec![3, 5], vec![6], vec![2]]);
        assert_eq!(group(&sizes, 5 * MIB).len(), sizes.len());
    }

    #[test]
    fn small_tensors_share_no_more_than_a_page() {
        const HALF: u64 = GPU_PAGE / 2;
        assert_eq!(group(&[HALF, 0, HALF - 256, 1, 1, HALF], 0), [vec![1], vec![0, 2, 3], vec![4, 5]]);
    }
}
