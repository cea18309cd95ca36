//! The memory that a keeper holds on one GPU.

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

    /// Takes one chunk towards `target`. `false` if there is no more to take.
    pub fn grow(&mut self, target: Mib) -> Result<bool, Failure> {
        let missing = target - self.held();
        let size = Mib(if missing < Mib(2) { 0 } else { missing.min(CHUNK).min(self.free() - HEADROOM).0 & !1 });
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

    /// Releases whole chunks until at most `target` is held.
    pub fn shrink(&mut self, target: Mib) {
        let mut surplus = Vec::new();
        while self.held() > target {
            surplus.extend(self.chunks.pop());
        }
        if !surplus.is_empty() {
            self.locks.set_held(self.held());
        }
        // Oldest first, which is lowest first. The driver puts each small part of the job's context at
        // the lowest free address; if that keeps falling, the parts scatter and waste some 20 MiB.
        if surplus.into_iter().rev().any(|chunk| self.cuda.release(chunk).is_err()) {
            // The job must get its memory, and our exit is the other way to return it.
            crate::sys::helper::exit();
        }
    }
}
