//! What the ledger says of the other claims on a guarded GPU.

use std::path::Path;

use crate::gpu::Snapshot;
use crate::gpu::nvidia::nvml::{Driver, Unit};
use crate::grant::Id;
use crate::ledger::format::{ClaimKind, Share};
use crate::ledger::{Claim, Entries, Ledger};
use crate::owners;
use crate::policy::PolicyInput;
use crate::policy::card::Card;
use crate::request::HoldMode;
use crate::units::{Mib, Moment};

/// Memory on the GPU that is promised to nobody. It includes every floor's margin.
#[derive(Clone, Copy)]
pub struct Room {
    pub unpromised: Mib,
    pub floors: u64,
}

/// Who holds memory for the job, other than its own keeper.
#[derive(Clone, Copy, PartialEq)]
pub enum Lender {
    /// A reservation or a job's hold, which lets go once the job is listed.
    UntilArrival,
    /// The same, and it holds again whenever the job is not listed.
    WhileAbsent,
    /// The floor of a job around this one, whose keeper the library asks too.
    Throughout,
}

pub struct Neighbours {
    ledger: &'static Path,
    share: &'static Share,
    driver: &'static Driver,
    unit: &'static Unit,
    stamp: Option<(i64, i64)>,
}

impl Neighbours {
    pub fn new(ledger: &'static Path, share: &'static Share, driver: &'static Driver, unit: &'static Unit) -> Self {
        Self { ledger, share, driver, unit, stamp: None }
    }

    pub fn claims(&self) -> Vec<Claim> {
        Ledger::open(self.ledger).and_then(|ledger| ledger.claims()).unwrap_or_default()
    }

    /// Whether a claim may have come or gone since the last call.
    pub fn have_changed(&mut self) -> bool {
        let stamp = Ledger::open(self.ledger).ok().and_then(|ledger| ledger.stamp());
        std::mem::replace(&mut self.stamp, stamp) != stamp
    }

    pub fn ledger(&self) -> Option<Ledger> {
        Ledger::open(self.ledger).ok()
    }

    /// Of this GPU alone.
    pub fn snapshot(&self) -> Snapshot {
        self.driver.snapshot_of(self.unit)
    }

    /// `None` if that cannot be told.
    pub fn room(&self) -> Option<Room> {
        let (ledger, gpu) = (self.ledger()?, &self.share.uuid);
        let entries = Entries { claims: ledger.claims().ok()?, ..Entries::default() };
        let snapshot = self.snapshot();
        let owners = &owners::find(&snapshot, &entries.claims);
        let input =
            PolicyInput { snapshot: &snapshot, entries: &entries, records: &ledger, owners, now: Moment::now() };
        let is_floor = |claim: &&Claim| claim.record.hold == Some(HoldMode::UntilExit) && claim.share_of(gpu).is_some();
        let unpromised = Card::all(&input).first().filter(|card| card.gpu.fault.is_none())?.room(Mib::ZERO);
        Some(Room { unpromised, floors: entries.claims.iter().filter(is_floor).count().max(1) as u64 })
    }

    pub fn lender(&self) -> Option<Lender> {
        let claims = self.claims();
        let find = |id: Option<Id>| claims.iter().find(|claim| Some(claim.id) == id);
        let ancestors =
            std::iter::successors(find(self.share.parent), |claim| find(claim.share_of(&self.share.uuid)?.0.parent));
        ancestors.take(claims.len()).find_map(|claim| match (claim.record.kind, claim.record.hold) {
            (ClaimKind::Reservation, _) => Some(Lender::UntilArrival),
            (_, Some(HoldMode::UntilExit)) => Some(Lender::Throughout),
            (_, Some(HoldMode::BetweenSteps)) => Some(Lender::WhileAbsent),
            _ => (claim.share_of(&self.share.uuid)?.1.held > Mib::ZERO).then_some(Lender::UntilArrival),
        })
    }

    /// Whether the claim that we draw on holds more than it may once it has made way for us.
    pub fn is_lender_holding(&self) -> bool {
        let claims = self.claims();
        let parent = claims.iter().find(|claim| Some(claim.id) == self.share.parent);
        parent
            .and_then(|parent| parent.share_of(&self.share.uuid))
            .is_some_and(|(theirs, kept)| kept.held > theirs.without(self.share))
    }
}
