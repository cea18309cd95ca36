//! What the ledger says of the other claims on a guarded GPU.

use std::path::Path;

use crate::debug::Logged;
use crate::gpu::Snapshot;
use crate::grant::Id;
use crate::keeper::driver;
use crate::keeper::silence::Silence;
use crate::ledger::format::{ClaimKind, Share};
use crate::ledger::{Claim, Entries, Ledger};
use crate::owners;
use crate::policy::PolicyInput;
use crate::policy::card::Card;
use crate::request::HoldMode;
use crate::units::{Mib, Moment};

/// Memory on the GPU that is promised to nobody. It includes every floor's margin.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub unpromised: Mib,
    pub floors: u64,
    /// The most that the other floors may take of it.
    pub other_margins: Mib,
    /// No other claim is on the GPU.
    pub is_alone: bool,
}

/// Who holds memory for the job, other than its own keeper.
#[derive(Clone, Copy, PartialEq)]
pub enum Provider {
    /// A reservation or a job's hold, which lets go once the job is listed.
    UntilArrival,
    /// The same, and it holds again whenever the job is not listed.
    WhileAbsent,
    /// The floor of a job around this one, whose keeper the library asks too.
    Throughout,
}

pub struct Neighbours {
    claim: Id,
    ledger: &'static Path,
    share: &'static Share,
    silence: Silence,
    stamp: Option<(i64, i64)>,
}

impl Neighbours {
    pub fn new(claim: Id, ledger: &'static Path, share: &'static Share, silence: Silence) -> Self {
        Self { claim, ledger, share, silence, stamp: None }
    }

    pub fn claims(&self) -> Vec<Claim> {
        self.ledger().and_then(|ledger| ledger.claims().logged()).unwrap_or_default()
    }

    /// Whether a claim may have come or gone since the last call.
    pub fn have_changed(&mut self) -> bool {
        let stamp = self.ledger().and_then(|ledger| ledger.stamp());
        std::mem::replace(&mut self.stamp, stamp) != stamp
    }

    pub fn ledger(&self) -> Option<Ledger> {
        Ledger::open(self.ledger).logged()
    }

    /// Of this GPU alone. `None` while the driver is silent.
    pub fn snapshot(&self) -> Option<Snapshot> {
        let gpu = &self.share.uuid;
        self.silence
            .ask(move || driver::needed().logged().and_then(|driver| Some(driver.snapshot_of(driver.unit(gpu)?))))?
    }

    /// Whether another claim is on the GPU.
    pub fn exist(&self) -> bool {
        self.claims().iter().any(|claim| claim.id != self.claim && claim.share_of(&self.share.uuid).is_some())
    }

    /// `None` if that cannot be told.
    pub fn room(&self) -> Option<Room> {
        self.judge_card(|card, claims| {
            let here = || claims.iter().filter_map(|claim| Some((claim, claim.share_of(&self.share.uuid)?.1)));
            let others = || here().filter(|(claim, _)| claim.id != self.claim);
            Room {
                // Once our claim has ended, what is left of its promise would pass for room, and be held twice.
                unpromised: card.position(self.claim).map_or(Mib::ZERO, |_| card.room(Mib::ZERO)),
                floors: here().filter(|(claim, _)| claim.record.hold == Some(HoldMode::UntilExit)).count() as u64,
                other_margins: others().map(|(_, kept)| kept.margin.most).sum(),
                is_alone: others().next().is_none(),
            }
        })
    }

    /// Whether the floors have made way for `promise` of our raised claim. `at_first` was read after the raise.
    pub fn have_made_way(&self, promise: Mib, at_first: &[Claim]) -> bool {
        let is_in_the_way = self.judge_card(|card, claims| {
            let filed = card.position(self.claim).map_or(promise, |ours| card.commitment(ours));
            card.margin_in_the_way(at_first, claims, filed - promise).is_some()
        });
        is_in_the_way != Some(true)
    }

    fn judge_card<T>(&self, judge: impl FnOnce(&Card<'_>, &[Claim]) -> T) -> Option<T> {
        let ledger = self.ledger()?;
        let entries = Entries { claims: ledger.claims().ok()?, ..Entries::default() };
        let snapshot = self.snapshot()?;
        let owners = &owners::find(&snapshot, &entries.claims);
        let input =
            PolicyInput { snapshot: &snapshot, entries: &entries, records: &ledger, owners, now: Moment::now() };
        Card::all(&input).first().filter(|card| card.gpu.fault.is_none()).map(|card| judge(card, &entries.claims))
    }

    pub fn provider(&self) -> Option<Provider> {
        let claims = self.claims();
        let find = |id: Option<Id>| claims.iter().find(|claim| Some(claim.id) == id);
        let ancestors =
            std::iter::successors(find(self.share.parent), |claim| find(claim.share_of(&self.share.uuid)?.0.parent));
        ancestors.take(claims.len()).find_map(|claim| match (claim.record.kind, claim.record.hold) {
            (ClaimKind::Reservation, _) => Some(Provider::UntilArrival),
            (_, Some(HoldMode::UntilExit)) => Some(Provider::Throughout),
            (_, Some(HoldMode::BetweenSteps)) => Some(Provider::WhileAbsent),
            _ => (claim.share_of(&self.share.uuid)?.1.held > Mib::ZERO).then_some(Provider::UntilArrival),
        })
    }

    /// Whether the claim that we draw on holds more than it may once it has made way for us.
    pub fn is_provider_holding(&self) -> bool {
        let claims = self.claims();
        let parent = claims.iter().find(|claim| Some(claim.id) == self.share.parent);
        parent
            .and_then(|parent| parent.share_of(&self.share.uuid))
            .is_some_and(|(theirs, kept)| kept.held > theirs.without(self.share))
    }
}
