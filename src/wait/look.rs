//! One look at the ledger and the driver, and what the policy made of it.

use crate::gpu::Snapshot;
use crate::grant::{Id, Uuid};
use crate::ledger::{Entries, Ledger};
use crate::owners::Owners;
use crate::policy::{Decision, PolicyInput, Verdict};
use crate::units::Moment;

pub struct Look {
    /// Whose look it is.
    pub us: Id,
    pub ledger: Ledger,
    pub entries: Entries,
    pub snapshot: Snapshot,
    pub began: Moment,
    /// When the snapshot was complete.
    pub taken: Moment,
    pub owners: Owners,
    /// Why each GPU is out of bounds, if it is.
    pub bars: Vec<Option<String>>,
    /// Empty until the policy has decided.
    pub verdicts: Vec<Verdict>,
}

impl Look {
    pub fn input(&self) -> PolicyInput<'_> {
        PolicyInput { snapshot: &self.snapshot, entries: &self.entries, owners: &self.owners, now: self.taken }
    }

    pub fn uuids(&self, gpus: impl IntoIterator<Item = usize>) -> Vec<Uuid> {
        gpus.into_iter().map(|gpu| self.snapshot.gpus[gpu].uuid.clone()).collect()
    }

    /// The GPUs that we may use and that have no fault.
    pub fn usable(&self) -> Vec<Uuid> {
        self.uuids(
            (0..self.bars.len()).filter(|&gpu| self.bars[gpu].is_none() && self.snapshot.gpus[gpu].fault.is_none()),
        )
    }

    /// `None` where one who asks for the same waits ahead of us.
    pub fn own_verdict(&self) -> Option<&Verdict> {
        self.verdicts.iter().find(|verdict| verdict.waiter == self.us)
    }

    pub fn own_decision(&self) -> Option<&Decision> {
        self.own_verdict().map(|verdict| &verdict.decision)
    }

    /// The load takes milliseconds to read, and matters only where there is a choice of GPUs.
    pub fn needs_load(&self) -> bool {
        let has_choice = match self.own_decision() {
            Some(Decision::Start { placements, reason }) => reason.qualifying() > placements.len(),
            _ => false,
        };
        has_choice && self.snapshot.gpus.iter().all(|gpu| gpu.load.is_none())
    }
}
