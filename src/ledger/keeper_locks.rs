//! How a keeper tells the ledger what it holds: by locks on its claim's record.
//!
//! The driver does not attribute memory that is held without a context, so readers must be told.
//! A lock's length is the amount. Unlike a write, a lock never waits for a disk, and it ends with
//! the keeper.

use std::fs::File;
use std::sync::Arc;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::folder::{CAREFULLY, Folder};
use super::format::claim_file;
use super::locked;
use crate::grant::Id;
use crate::sys::lock::{self, Range};
use crate::units::Mib;

/// The holder locks the first byte, and one who vouches for it the second.
pub const PROOF_OF_LIFE: Range = Range { start: 0, len: 2 };
const SPAN: i64 = 1 << 30;

fn held_range(share: usize) -> Range {
    Range { start: (share as i64 + 1) << 32, len: SPAN }
}

fn context_range(share: usize) -> Range {
    Range { start: held_range(share).start + 2 * SPAN, len: 1 }
}

/// What the keeper of one share says of itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeeperState {
    pub held: Mib,
    pub keeper: Option<u32>,
    /// It has a CUDA context, or is about to make one.
    pub has_context: bool,
}

pub fn read(file: &File, share: usize) -> KeeperState {
    let (held, context) = (lock::writer(file, held_range(share)), lock::writer(file, context_range(share)));
    KeeperState {
        held: Mib(held.map_or(0, |lock| lock.len.clamp(0, SPAN) as u64)),
        keeper: held.or(context).and_then(|lock| lock.pid),
        has_context: context.is_some(),
    }
}

/// The locks by which a keeper reports on one share.
#[derive(Clone)]
pub struct KeeperLocks {
    file: Arc<File>,
    share: usize,
}

impl KeeperLocks {
    pub(super) fn open(folder: &Folder, claim: Id) -> Option<Self> {
        let name = claim_file(claim);
        let file = Arc::new(File::from(openat(folder, name.as_str(), CAREFULLY | OFlag::O_RDWR, Mode::empty()).ok()?));
        locked::register(folder.path.join(name), &file);
        Some(Self { file, share: 0 })
    }

    pub fn for_share(&self, share: usize) -> Self {
        Self { file: Arc::clone(&self.file), share }
    }

    /// Call after taking memory and before releasing it, so that the lock never says too much.
    pub fn set_held(&self, amount: Mib) {
        let Range { start, len: room } = held_range(self.share);
        let len = (amount.0 as i64).clamp(0, room - 1);
        lock::unlock(&*self.file, Range { start: start + len, len: room - len });
        if len > 0 {
            let _ = lock::try_lock(&*self.file, Range { start, len });
        }
    }

    /// Shows the claim to be alive on its holder's behalf.
    pub fn vouch(&self) {
        let _ = lock::try_lock(&*self.file, Range { start: 1, len: 1 });
    }

    pub fn set_context(&self, has_context: bool) {
        match has_context {
            true => drop(lock::try_lock(&*self.file, context_range(self.share))),
            false => lock::unlock(&*self.file, context_range(self.share)),
        }
    }
}
