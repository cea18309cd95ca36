//! What the policy is given.

use crate::gpu::Snapshot;
use crate::grant::Uuid;
use crate::ledger::{Entries, QueueRecords};
use crate::owners::Owners;
use crate::units::Moment;

/// All that a decision rests on. Verdicts refer to its parts by position.
#[derive(Clone, Copy)]
pub struct PolicyInput<'a> {
    pub snapshot: &'a Snapshot,
    pub entries: &'a Entries,
    pub records: &'a dyn QueueRecords,
    pub owners: &'a Owners,
    pub now: Moment,
}
impl PolicyInput<'_> {
    /// The positions in the snapshot of those among `gpus` that can be seen from here.
    pub fn positions(&self, gpus: &[Uuid]) -> Vec<usize> {
        (0..self.snapshot.gpus.len()).filter(|&gpu| gpus.contains(&self.snapshot.gpus[gpu].uuid)).collect()
    }
}
