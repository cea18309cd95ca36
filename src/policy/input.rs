//! What the policy is given.

use crate::gpu::Snapshot;
use crate::ledger::Entries;
use crate::owners::Owners;
use crate::units::Moment;

/// All that a decision rests on. Verdicts refer to its parts by position.
#[derive(Clone, Copy)]
pub struct PolicyInput<'a> {
    pub snapshot: &'a Snapshot,
    pub entries: &'a Entries,
    pub owners: &'a Owners,
    pub now: Moment,
}
