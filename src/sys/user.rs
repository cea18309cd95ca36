//! Users, by the numbers that the machine knows them by.
//!
//! A user namespace renumbers them: under `unshare -r` we are 0, and everyone else is nobody. All
//! who share a ledger must agree on who is who, so numbers are translated to those outside it.

use std::sync::OnceLock;

use itertools::Itertools;

/// Each range's first number here, its first number outside, and its length.
type Ranges = Vec<(u32, u32, u32)>;

fn parse(uid_map: &str) -> Ranges {
    uid_map.split_whitespace().filter_map(|number| number.parse().ok()).tuples().collect()
}

fn translate(local: u32, ranges: &Ranges) -> Option<u32> {
    let within = |&(first, outside, length): &(u32, u32, u32)| {
        local.checked_sub(first).filter(|&offset| offset < length).and_then(|offset| outside.checked_add(offset))
    };
    if ranges.is_empty() { Some(local) } else { ranges.iter().find_map(within) }
}

/// The user whom the kernel has shown us as `local`. `None` for one who has no number here.
pub fn from_local(local: u32) -> Option<u32> {
    /// What the kernel shows in place of such a user. A container may have a user of this number too.
    const NOBODY: u32 = 65534;
    static RANGES: OnceLock<Ranges> = OnceLock::new();
    let ranges = RANGES.get_or_init(|| parse(&std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default()));
    translate(local, ranges).filter(|&user| local != NOBODY || user == NOBODY || local == local_uid())
}

pub fn local_uid() -> u32 {
    nix::unistd::geteuid().as_raw()
}

pub fn our_uid() -> u32 {
    from_local(local_uid()).unwrap_or_else(local_uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rootless_containers_users_have_their_numbers_outside_it() {
        let ranges = parse("         0       1000          1\n         1     100000      65536\n");
        assert_eq!(
            [0, 1, 33, 70_000].map(|user| translate(user, &ranges)),
            [Some(1000), Some(100_000), Some(100_032), None]
        );
    }

    #[test]
    fn outside_a_container_and_without_a_map_they_are_as_shown() {
        assert_eq!([parse("0 0 4294967295"), parse("")].map(|ranges| translate(1000, &ranges)), [Some(1000); 2]);
    }
}
