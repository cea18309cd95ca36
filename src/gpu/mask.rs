//! `CUDA_VISIBLE_DEVICES`, read exactly as CUDA reads it.

use crate::grant::Uuid;

/// What C's conversions skip.
const BLANKS: [char; 6] = [' ', '\t', '\n', '\x0b', '\x0c', '\r'];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// Positions in the list of devices, in the mask's order.
    pub visible: Vec<usize>,
    /// The entry at which CUDA stops reading, where that loses something.
    pub cut_at: Option<String>,
    /// A device is named twice, which makes CUDA reject the whole list.
    pub has_duplicate: bool,
}

/// The first entry decides whether the list is one of UUIDs or of indices.
pub fn names_uuids(mask: &str) -> bool {
    mask.starts_with("GPU-") || mask.starts_with("MIG-")
}

/// `devices` are in CUDA's order.
pub fn read(mask: &str, devices: &[&Uuid]) -> Reading {
    let mut reading = Reading::default();
    for entry in mask.split(',') {
        let found =
            if names_uuids(mask) { by_uuid(entry, devices) } else { by_index(entry).filter(|&i| i < devices.len()) };
        match found {
            Some(device) if reading.visible.contains(&device) => {
                return Reading { has_duplicate: true, ..Reading::default() };
            }
            Some(device) => reading.visible.push(device),
            None => break,
        }
    }
    reading.cut_at = cut_at(mask, reading.visible.len());
    reading
}

/// The entry after the first `read` ones, unless only commas follow.
pub fn cut_at(mask: &str, read: usize) -> Option<String> {
    let mut rest = mask.split(',').skip(read).peekable();
    let next = (*rest.peek()?).to_owned();
    rest.any(|entry| !entry.trim().is_empty()).then_some(next)
}

/// As `strtoul` reads it, narrowed to 32 bits: whatever follows the digits is ignored.
fn by_index(entry: &str) -> Option<usize> {
    let signed = entry.trim_start_matches(BLANKS);
    let unsigned = signed.strip_prefix(['+', '-']).unwrap_or(signed);
    let digits = &unsigned[..unsigned.find(|c: char| !c.is_ascii_digit()).unwrap_or(unsigned.len())];
    let value: u64 = digits.parse().ok()?;
    Some(if signed.starts_with('-') { value.wrapping_neg() } else { value } as u32 as usize)
}

/// Only the digits count: `MIG-` may name a whole card, and dashes alone are a prefix of every UUID.
/// CUDA converts each place by itself and skips blanks as it does, so a blank stands for the digit after it.
fn by_uuid(entry: &str, devices: &[&Uuid]) -> Option<usize> {
    let rest = entry.get(4..).filter(|rest| names_uuids(entry) && !rest.is_empty())?;
    let places = rest.char_indices().filter(|&(_, c)| c != '-').take(32);
    let digit_at = |(place, _): (usize, char)| rest[place..].trim_start_matches(BLANKS).chars().next();
    let digits = places.map(digit_at).collect::<Option<String>>()?.to_lowercase();
    let mut matching = (0..devices.len()).filter(|&i| devices[i].digits().starts_with(&digits));
    matching.next().filter(|_| matching.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sees(mask: &str) -> Vec<usize> {
        let uuids = ["GPU-c4581111-aaaa-bbbb-cccc-0123456789ab", "GPU-c4592222-aaaa-bbbb-cccc-0123456789ab"]
            .map(|u| Uuid(u.into()));
        read(mask, &[&uuids[0], &uuids[1]]).visible
    }

    #[test]
    fn an_index_is_read_like_strtol_and_a_bad_entry_ends_the_list() {
        for mask in ["0", " 0", "0 ", "0,", "00", "+0", "0abc", "0.0", "0;1", "0,2", "0,-1,1", "0,GPU-c459"] {
            assert_eq!(sees(mask), [0], "{mask}");
        }
        assert_eq!(sees("1, 0"), [1, 0]);
    }

    #[test]
    fn some_masks_show_nothing() {
        for mask in [
            "",
            ",0",
            "2,0",
            "-1",
            "\"0\"",
            "[0]",
            "all",
            "NoDevFiles",
            "0,0",
            "GPU-c458,GPU-c4581",
            "GPU-",
            "gpu-c458",
            "c458",
            "GPU-c45",
            "é",
        ] {
            assert_eq!(sees(mask), [0; 0], "{mask}");
        }
    }

    #[test]
    fn a_uuid_may_be_cut_short_or_in_upper_case() {
        assert_eq!(sees("GPU-C459,GPU-c4581111-aaaa-bbbb-cccc-0123456789ab"), [1, 0]);
        assert_eq!(sees("GPU-c459,0"), [1]);
    }

    #[test]
    fn a_blank_in_a_uuid_stands_for_the_digit_after_it() {
        for mask in ["GPU-c458 1", "GPU-c458\t  1-aaaa", "GPU-c4581111-aaaa-bbbb-cccc-0123456789a b"] {
            assert_eq!(sees(mask), [0], "{mask}");
        }
        for mask in ["GPU-c458 ", "GPU-c458\r", "GPU-c4 58", "GPU-c458 -1", "GPU-c4581111 aaaa-bbbb"] {
            assert_eq!(sees(mask), [0; 0], "{mask}");
        }
    }

    #[test]
    fn a_trailing_comma_is_no_cut() {
        assert_eq!((cut_at("0,", 1), cut_at("0,7,1", 1)), (None, Some("7".to_owned())));
    }
}
