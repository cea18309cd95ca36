//! Turns a decision into a claim, and a claim into a hold.

use std::time::Duration;

use super::look::Look;
use super::{Delay, Granted, Wait};
use crate::error::Result;
use crate::keeper::{self, HoldTarget, KeeperHandle};
use crate::ledger::format::{ClaimKind, ClaimRecord, FORMAT, Share};
use crate::ledger::{Claim, Ledger, Locking, OwnedRecord};
use crate::owners;
use crate::policy::{Decision, Placement};
use crate::request::HoldMode;
use crate::sys::process::{Identity, boot_id};
use crate::units::{Mib, Moment};

/// A snapshot older than this is not acted on: we may have been stopped since.
const FRESH: Duration = Duration::from_millis(500);
/// How long to try for the lock before saying who has it.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub enum Taking {
    Granted(Box<Granted>),
    /// Things have changed; look again at once.
    Again,
    Delay(Delay),
}

/// What we have gathered so far.
pub struct Gathered {
    pub claim: OwnedRecord,
    record: ClaimRecord,
}

impl Wait<'_> {
    /// What `look` tells us to claim, where that is not what we have.
    pub(super) fn wanted(&self, look: &Look) -> Option<(ClaimKind, Vec<Placement>)> {
        let gathers = match self.own_decision(look) {
            Some(Decision::Start { placements, .. }) => return Some((self.spec.kind, placements.clone())),
            Some(Decision::Wait { gathers, .. }) if !self.is_single_look() => &gathers[..],
            _ => &[],
        };
        let have = self.gathered.iter().flat_map(|gathered| &gathered.record.gpus).map(|share| &share.uuid);
        (!have.eq(&look.uuids(gathers.iter().map(|placement| placement.gpu))))
            .then(|| (ClaimKind::Gathering, gathers.to_vec()))
    }

    pub(super) fn take(&mut self, mut look: Look) -> Result<Taking> {
        let ledger = Ledger::open(&self.path)?;
        let transaction = match ledger.lock(self.signals, self.patience().min(Moment::after(LOCK_PATIENCE)))? {
            Locking::Locked(transaction) => transaction,
            Locking::Blocked(pid) => return Ok(Taking::Delay(Delay::LedgerBlocked(pid))),
            Locking::Moved => return Ok(Taking::Again),
        };
        if (look.taken + FRESH).has_passed() {
            return Ok(Taking::Again);
        }
        // The decision was made without the lock, and stands only if no claim has changed since.
        if !are_same(&ledger.claims()?, &look.entries.claims) {
            let mut entries = ledger.entries(Some(&self.entry.waiter))?;
            credit_only_what_was_held_throughout(&mut entries.claims, &look.entries.claims);
            look.owners = owners::find(&look.snapshot, &entries.claims);
            look.entries = entries;
            self.judge(&mut look);
        }
        let Some((kind, placements)) = self.wanted(&look) else { return Ok(Taking::Again) };
        let record = self.record(kind, &placements, &look);
        let Some(claim) = transaction.claim(self.entry.id(), &record)? else { return Ok(Taking::Again) };
        self.gathered = None;

        if self.spec.needs_keeper() && !self.hold(&placements, &look)? {
            return Ok(Taking::Delay(Delay::Outrun));
        }
        if kind == ClaimKind::Gathering {
            self.gathered = (!placements.is_empty()).then_some(Gathered { claim, record });
            self.entry.announce(&look.entries.tickets);
            return Ok(Taking::Again);
        }
        self.entry.leave();
        self.entry.announce(&look.entries.tickets);
        if self.reporter.is_verbose() {
            self.explain(&look);
        }
        keeper::await_reservations(&ledger, &record, &look.entries, self.signals)?;
        let usable = self.usable.len();
        let waited = self.has_said_so.get().then(|| Moment::now() - self.spec.arrived);
        Ok(Taking::Granted(Box::new(Granted {
            id: self.entry.id(),
            claim,
            record,
            usable,
            snapshot: look.snapshot,
            keeper: self.keeper.take(),
            waited,
        })))
    }

    fn record(&self, kind: ClaimKind, placements: &[Placement], look: &Look) -> ClaimRecord {
        let share = |&Placement { gpu, mib, whole, parent, .. }: &Placement| Share {
            uuid: look.snapshot.gpus[gpu].uuid.clone(),
            mib,
            whole,
            parent,
        };
        let is_final = kind != ClaimKind::Gathering;
        let granted = Moment::now();
        ClaimRecord {
            format: FORMAT,
            boot: boot_id().to_owned(),
            holder: if is_final { self.spec.holder } else { Some(Identity::of(std::process::id())) },
            until: self.spec.span.filter(|_| is_final).map(|span| (granted + span).min(self.spec.latest_end)),
            gpus: placements.iter().map(share).collect(),
            kind,
            label: self.spec.label.clone(),
            granted,
            slurm_job: crate::gpu::slurm::job(),
            hold: if is_final { self.spec.hold } else { Some(HoldMode::UntilCuda) },
            keep_warm: self.spec.keep_warm && is_final,
            place: self.own_verdict(look).map(|verdict| verdict.place).unwrap_or_default(),
        }
    }

    /// `false` if a rival got there first.
    fn hold(&mut self, placements: &[Placement], look: &Look) -> Result<bool> {
        let target = |placement: &Placement| {
            let gpu = look.snapshot.gpus[placement.gpu].uuid.clone();
            let amount = if placement.whole { placement.available } else { placement.mib };
            let parent = placement.parent.and_then(|parent| look.entries.claim(parent));
            HoldTarget { amount: amount - parent.map_or(Mib::ZERO, |parent| kept_by(parent, &gpu, amount)), gpu }
        };
        let targets: Vec<HoldTarget> = placements.iter().map(target).collect();
        let patience = self.patience();
        // CUDA shows a process only one MIG slice, so the keeper that waited may have the wrong one.
        let mut keeper =
            match self.keeper.take().filter(|keeper| targets.iter().all(|target| keeper.reaches(&target.gpu))) {
                Some(keeper) => keeper,
                None => KeeperHandle::start(&look.uuids(placements.iter().map(|placement| placement.gpu)), &self.path)?,
            };
        let has_taken = keeper.take(self.entry.id(), targets, self.signals, patience)?;
        self.keeper = Some(keeper);
        Ok(has_taken)
    }
}

/// How much of `amount` the keeper of the claim that we draw on looks after.
fn kept_by(parent: &Claim, gpu: &crate::grant::Uuid, amount: Mib) -> Mib {
    match parent.share_of(gpu) {
        Some((share, _)) if parent.record.kind == ClaimKind::Reservation && !share.whole => share.mib,
        Some((_, kept)) if kept.held > Mib::ZERO => amount,
        _ if parent.record.kind == ClaimKind::Reservation || parent.record.hold == Some(HoldMode::BetweenSteps) => {
            amount
        }
        _ => Mib::ZERO,
    }
}

fn are_same(now: &[Claim], then: &[Claim]) -> bool {
    let essence =
        |claim: &Claim| (claim.id, claim.record.granted, claim.kept.iter().map(|kept| kept.held).collect::<Vec<Mib>>());
    now.iter().map(essence).eq(then.iter().map(essence))
}

/// The snapshot lies between the two readings, and may not show memory that only one of them has as held.
fn credit_only_what_was_held_throughout(now: &mut [Claim], then: &[Claim]) {
    for claim in now {
        let earlier = then.iter().find(|earlier| earlier.id == claim.id);
        for (share, kept) in claim.record.gpus.iter().zip(&mut claim.kept) {
            kept.held = kept.held.min(
                earlier.and_then(|earlier| earlier.share_of(&share.uuid)).map_or(Mib::ZERO, |(_, kept)| kept.held),
            );
        }
    }
}
