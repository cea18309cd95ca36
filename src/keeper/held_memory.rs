//! The memory that a keeper holds on one GPU.

use itertools::Itertools;

use super::cuda::{Chunk, Cuda, Failure};
use crate::gpu::nvidia::nvml::Unit;
use crate::ledger::keeper_locks::KeeperLocks;
use crate::units::Mib;

/// Always left free: a job must be able to begin its context, since that is the sign to release.
pub const HEADROOM: Mib = Mib::GIB;
/// One call for a whole card has taken 224 ms. Small chunks let the keeper look between them.
pub const CHUNK: Mib = Mib::GIB;

/// The driver's bookkeeping, ours included, may take this much of what was seen as available.
const TOLERANCE: Mib = Mib(64);

/// How to cut up what is to be held. A chunk can be released only whole.
#[derive(Clone, Copy)]
pub enum ChunkSizes {
    /// None is larger than `CHUNK`.
    Even,
    /// One for nearly all, then even ones. The driver makes a job wait while it releases a chunk, so a job
    /// cannot get ahead of a single release, however little time the keeper is given.
    Bulk,
    /// Ever smaller ones, so that nearly any amount can be released exactly.
    Graded,
    /// The same with fewer calls, for memory that lies in the open.
    Few,
}

impl ChunkSizes {
    fn next(self, missing: Mib) -> Mib {
        let power_of_two = |mib: u64| Mib(1 << mib.max(1).ilog2());
        let size = match self {
            Self::Bulk if missing > CHUNK + CHUNK => missing - CHUNK,
            Self::Even | Self::Bulk => CHUNK,
            Self::Graded => power_of_two(missing.0 / 8).clamp(Mib(8), CHUNK),
            Self::Few => Mib(missing.0 * 3 / 4).max(Mib(256)),
        };
        Mib(size.min(missing).0 & !1)
    }
}

pub struct HeldMemory {
    pub cuda: &'static Cuda,
    pub device: i32,
    pub unit: &'static Unit,
    pub locks: KeeperLocks,
    /// How much it is meant to hold.
    pub amount: Mib,
    chunks: Vec<Chunk>,
}

impl HeldMemory {
    pub fn new(cuda: &'static Cuda, device: i32, unit: &'static Unit, locks: KeeperLocks) -> Self {
        Self { cuda, device, unit, locks, amount: Mib::ZERO, chunks: Vec::new() }
    }

    pub fn held(&self) -> Mib {
        self.chunks.iter().map(|chunk| chunk.size).sum()
    }

    pub fn free(&self) -> Mib {
        self.unit.memory().map_or(Mib::ZERO, |memory| memory.free)
    }

    /// All of the amount is held, or else lies free within the headroom.
    pub fn is_secure(&self) -> bool {
        self.held() + self.free().min(HEADROOM) + TOLERANCE >= self.amount
    }

    /// Takes one chunk towards `target`, but none of the headroom. `false` if there is no more to take.
    pub fn grow(&mut self, sizes: ChunkSizes, target: Mib) -> Result<bool, Failure> {
        let missing = target - self.held();
        self.grow_by(sizes, if missing < Mib(2) { missing } else { missing.min(self.free() - HEADROOM) })
    }

    /// Takes one chunk of `missing`, however little that leaves free.
    pub fn grow_by(&mut self, sizes: ChunkSizes, missing: Mib) -> Result<bool, Failure> {
        let size = sizes.next(missing);
        if size == Mib::ZERO {
            return Ok(false);
        }
        match self.cuda.allocate(self.device, size) {
            Ok(chunk) => self.chunks.push(chunk),
            Err(failure) if failure.is_contention() => return Ok(false),
            Err(failure) => return Err(failure),
        }
        self.locks.set_held(self.held());
        Ok(true)
    }

    /// Releases the newest chunks until at most `target` is held.
    pub fn shrink(&mut self, target: Mib) {
        let mut surplus = Vec::new();
        while self.held() > target {
            surplus.extend(self.chunks.pop());
        }
        // Oldest first, which is lowest first. The driver puts each small part of the job's context at
        // the lowest free address; if that keeps falling, the parts scatter and waste some 20 MiB.
        self.release(surplus.into_iter().rev().collect());
    }

    /// Releases as much as whole chunks allow without exceeding `amount`.
    pub fn release_at_most(&mut self, amount: Mib) {
        let chunks = self.remove_within(amount);
        self.release(chunks);
    }

    /// Releases `amount` or all, and as little more as it can.
    pub fn release_at_least(&mut self, amount: Mib) {
        let mut chunks = self.remove_within(amount);
        if chunks.iter().map(|chunk| chunk.size).sum::<Mib>() < amount {
            // Any that is left covers the rest, and may make smaller ones needless.
            chunks.extend(self.chunks.iter().position_min_by_key(|chunk| chunk.size).map(|at| self.chunks.remove(at)));
            chunks.sort_by_key(|chunk| chunk.size);
            while chunks.iter().skip(1).map(|chunk| chunk.size).sum::<Mib>() >= amount {
                self.chunks.push(chunks.remove(0));
            }
        }
        self.release(chunks);
    }

    /// Smallest first, so that the least lies free while the rest is being released.
    fn remove_within(&mut self, mut amount: Mib) -> Vec<Chunk> {
        let mut removed = Vec::new();
        let fitting = |chunks: &[Chunk], amount: Mib| {
            chunks.iter().positions(|chunk| chunk.size <= amount).max_by_key(|&at| chunks[at].size)
        };
        while let Some(at) = fitting(&self.chunks, amount) {
            amount = amount - self.chunks[at].size;
            removed.insert(0, self.chunks.remove(at));
        }
        removed
    }

    fn release(&self, chunks: Vec<Chunk>) {
        if !chunks.is_empty() {
            self.locks.set_held(self.held());
        }
        if chunks.into_iter().any(|chunk| self.cuda.release(chunk).is_err()) {
            // The job must get its memory, and our exit is the other way to return it.
            crate::sys::helper::exit();
        }
    }
}
