//! Each user's latest grants. They outlive the claims, since a job's end is when turns matter.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::folder::{CAREFULLY, Folder, unmasked};
use super::format::{ClaimRecord, FORMAT, Turn, TurnsRecord};
use crate::sys::process::boot_id;
use crate::sys::user::{local_uid, our_uid};

/// More than one, so that a grant to an overtaker does not hide the last one made in order.
const KEPT_PER_GPU: usize = 3;

fn file(user: u32) -> String {
    format!("turns-{user}")
}

pub fn read(folder: &Folder, user: u32) -> Vec<Turn> {
    let entry = folder.entry(&file(user)).ok().flatten().filter(|entry| entry.may_be_owned_by(user));
    let record = entry.and_then(|entry| entry.record::<TurnsRecord>());
    record.filter(|record| record.boot == boot_id()).map_or_else(Vec::new, |record| record.turns)
}

/// Call with the ledger locked. A failure costs other users one turn at worst, and is not reported.
pub fn add(folder: &Folder, claim: &ClaimRecord) {
    let user = our_uid();
    let new = claim.gpus.iter().map(|share| Turn {
        uuid: share.uuid.clone(),
        arrived: claim.place.arrived,
        granted: claim.granted,
    });
    let mut turns: Vec<Turn> = Vec::new();
    for turn in new.chain(read(folder, user)) {
        if turns.iter().filter(|kept| kept.uuid == turn.uuid).count() < KEPT_PER_GPU {
            turns.push(turn);
        }
    }
    turns.truncate(400);
    let Ok(mut content) = serde_json::to_vec(&TurnsRecord { format: FORMAT, boot: boot_id().to_owned(), turns }) else {
        return;
    };
    let flags = CAREFULLY | OFlag::O_WRONLY | OFlag::O_CREAT;
    let Ok(file) =
        unmasked(|| openat(folder, file(user).as_str(), flags, Mode::from_bits_truncate(0o644))).map(File::from)
    else {
        return;
    };
    // A second link would mean that someone has put another of our files under this name.
    if let Some(meta) =
        file.metadata().ok().filter(|meta| meta.is_file() && meta.uid() == local_uid() && meta.nlink() == 1)
    {
        // Written in place and padded: replacing or truncating a file makes ext4 flush it.
        content.resize(content.len().max(meta.len().min(1 << 16) as usize), b' ');
        let _ = file.write_all_at(&content, 0);
    }
}
