//! One look at the ledger and the driver, and what the policy made of it.

use super::records::CachedRecords;
use crate::gpu::Snapshot;
use crate::grant::Uuid;
use crate::ledger::format::Ticket;
use crate::ledger::{Entries, Ledger};
use crate::owners::Owners;
use crate::policy::{Decision, Plan, PolicyInput, Verdict};
use crate::settings::Settings;
use crate::units::Moment;

/// One of a look's `bars`.
pub const FAR_SMALLER: &str = "far smaller than the others, and not used without --min-free";

pub struct Look {
    /// Whose look it is.
    pub us: Ticket,
    pub ledger: Ledger,
    pub entries: Entries,
    pub records: CachedRecords,
    pub snapshot: Snapshot,
    pub has_load: bool,
    pub began: Moment,
    /// When the snapshot was complete.
    pub taken: Moment,
    pub owners: Owners,
    pub settings: Settings,
    /// Why each GPU is out of bounds, if it is.
    pub bars: Vec<Option<String>>,
    /// Empty until the policy has decided.
    pub plan: Plan,
}

impl Look {
    pub fn input(&self) -> PolicyInput<'_> {
        let Self { snapshot, entries, records, owners, .. } = self;
        PolicyInput { snapshot, entries, records, owners, now: Moment::now() }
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
        self.plan.verdicts.iter().find(|verdict| verdict.id() == self.us.id)
    }

    pub fn own_decision(&self) -> Option<&Decision> {
        self.own_verdict().map(|verdict| &verdict.decision)
    }

    /// The load takes milliseconds to read. It matters where somebody limits it, or where we have a choice of GPUs.
    pub fn lacks_load(&self) -> bool {
        let limits_load =
            |verdict: &Verdict| verdict.waiter.record.request.as_ref().is_some_and(|it| it.max_util.is_some());
        let has_choice = match self.own_decision() {
            Some(Decision::Start { placements, reason }) => reason.qualifying() > placements.len(),
            _ => false,
        };
        !self.has_load && (has_choice || self.plan.verdicts.iter().any(limits_load))
    }
}
