//! Splits elements into *planes*: all first bytes, then all second bytes, and so on.
//!
//! The bytes of a weight's mantissa are noise, while the byte with its exponent takes only a few values. Side by side
//! they compress badly, but the exponents' plane alone shrinks to a third.
//!
//! The usual widths have loops of their own, which the compiler vectorises.

use zstd::bulk::Compressor;
use zstd::zstd_safe::CParameter;

/// A compressor that is tuned for planes.
///
/// What repeats among exponents does so by chance, and coding it as a match costs both space and time. So this looks
/// only for long matches, and at the fastest level only nearby, which still finds runs.
pub(crate) fn compressor(level: i32) -> std::io::Result<Compressor<'static>> {
    let mut compressor = Compressor::new(level)?;
    compressor.set_parameter(CParameter::MinMatch(7))?;
    if level <= 1 {
        compressor.set_parameter(CParameter::HashLog(6))?;
    }
    Ok(compressor)
}

/// Fills `planes` from `elements`, which have `width` bytes each. Both have one length, a multiple of `width`.
pub(crate) fn split(width: usize, elements: &[u8], planes: &mut [u8]) {
    let count = elements.len() / width;
    for (byte, plane) in planes.chunks_exact_mut(count.max(1)).enumerate() {
        let shift = 8 * byte as u32;
        match width {
            1 => plane.copy_from_slice(elements),
            2 => take(elements, plane, |element| u16::from_le_bytes(element).wrapping_shr(shift) as u8),
            4 => take(elements, plane, |element| u32::from_le_bytes(element).wrapping_shr(shift) as u8),
            _ => {
                for (value, element) in plane.iter_mut().zip(elements.chunks_exact(width)) {
                    *value = element[byte];
                }
            }
        }
    }
}

fn take<const WIDTH: usize>(elements: &[u8], plane: &mut [u8], byte_of: impl Fn([u8; WIDTH]) -> u8) {
    for (value, element) in plane.iter_mut().zip(elements.as_chunks().0) {
        *value = byte_of(*element);
    }
}

/// The reverse of [`split`], for planes that lie back to back.
pub(crate) fn unshuffle(width: usize, planes: &[u8], elements: &mut [u8]) {
    let count = elements.len() / width;
    if count > 0 {
        join(&Vec::from_iter(planes.chunks_exact(count)), elements);
    }
}

/// Fills `elements` from `planes`, one for each byte of an element.
pub(crate) fn join(planes: &[&[u8]], elements: &mut [u8]) {
    match planes {
        [only] => elements.copy_from_slice(only),
        [a, b] => {
            for (element, (a, b)) in elements.as_chunks_mut().0.iter_mut().zip(a.iter().zip(*b)) {
                *element = [*a, *b];
            }
        }
        [a, b, c, d] => {
            let bytes = a.iter().zip(*b).zip(c.iter().zip(*d));
            for (element, ((a, b), (c, d))) in elements.as_chunks_mut().0.iter_mut().zip(bytes) {
                *element = [*a, *b, *c, *d];
            }
        }
        _ => {
            for (number, element) in elements.chunks_exact_mut(planes.len()).enumerate() {
                for (value, plane) in element.iter_mut().zip(planes) {
                    *value = plane[number];
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_plane_has_one_byte_of_every_element() {
        for width in 1..=9 {
            for count in [0, 1, 5, 100] {
                let elements: Vec<_> = (0..width * count).map(|index| (index * 7) as u8).collect();
                let mut planes = vec![0; elements.len()];
                split(width, &elements, &mut planes);
                let expected = (0..width).flat_map(|byte| elements.iter().skip(byte).step_by(width));
                assert!(planes.iter().eq(expected), "{width} {count}");

                let mut joined = vec![0; elements.len()];
                unshuffle(width, &planes, &mut joined);
                assert_eq!(joined, elements);
            }
        }
    }
}
