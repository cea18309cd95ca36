//! Turns a decision into a claim, under the ledger's lock.

use std::time::Duration;

use super::context::Context;
use super::decide::Decider;
use super::delay::{Attempt, Delay};
use super::holding::{Gathered, Holding};
use super::look::Look;
use super::observe::Observer;
use super::spec::ClaimSpec;
use crate::error::Result;
use crate::gpu::nvidia::nvml::Extras;
use crate::gpu::{Gpu, Snapshot, slurm};
use crate::grant::Uuid;
use crate::ledger::format::{ClaimKind, ClaimRecord, FORMAT, Share};
use crate::ledger::{Claim, Locking, OwnedRecord, Waiter};
use crate::owners;
use crate::policy::{Decision, Placement};
use crate::request::HoldMode;
use crate::sys::process::{Identity, boot_id};
use crate::timing::FRESH;
use crate::units::{Mib, Moment};

/// How long to try for the lock before saying who has it.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// How long to look for released memory, which another process may have taken meanwhile.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

pub enum Commit {
    Claimed(OwnedRecord, Box<ClaimRecord>),
    /// We hold more or fewer GPUs than before, and wait for the rest.
    Gathered,
    /// Things have changed since the look.
    Outdated,
}

/// What `look` tells us to claim, where that is not what we have.
pub fn wanted(spec: &ClaimSpec<'_>, look: &Look, holding: &Holding<'_>) -> Option<(ClaimKind, Vec<Placement>)> {
    let gathers = match look.own_decision() {
        Some(Decision::Start { placements, .. }) => return Some((spec.kind, placements.clone())),
        Some(Decision::Wait { gathers, .. }) if !spec.is_single_look() => &gathers[..],
        _ => &[],
    };
    let have = holding.gathered.iter().flat_map(|gathered| &gathered.gpus).map(|share| &share.uuid);
    (!have.eq(&look.uuids(gathers.iter().map(|placement| placement.gpu))))
        .then(|| (ClaimKind::Gathering, gathers.to_vec()))
}

/// However long the decision took, it is not thrown away. Our own part of it is checked against
/// the claims as they are under the lock, and against a snapshot that is still fresh then.
pub fn commit(
    cx: Context<'_>,
    look: &mut Look,
    us: &Waiter,
    observer: &mut Observer<'_>,
    decider: &mut Decider,
    holding: &mut Holding<'_>,
) -> Attempt<Commit> {
    holding.prepare(look)?;
    let (ledger, planned_on) = (look.ledger.clone(), look.taken);
    let transaction = loop {
        match ledger.lock(cx.signals, cx.spec.patience().min(Moment::after(LOCK_PATIENCE)))? {
            Locking::Locked(transaction) if !(look.taken + FRESH).has_passed() => break transaction,
            // The driver may hang, so it is never asked under the lock.
            Locking::Locked(transaction) => drop(transaction),
            Locking::Blocked(pid) => return Err(Delay::LedgerBlocked(pid).into()),
            Locking::Moved => return Ok(Commit::Outdated),
        }
        observer.refresh(look, look.has_load)?;
    };
    let mut claims = ledger.claims()?;
    if look.taken != planned_on || !are_same(&claims, &look.entries.claims) {
        credit_only_what_was_held_throughout(&mut claims, &look.entries.claims);
        look.owners = owners::find(&look.snapshot, &claims);
        look.entries.set_claims(claims);
        decider.recheck(look, us);
    }
    // A step whose job has ended has a place in the queue like anyone else, and a different plan.
    let has_lost_parent = us.record.parent.is_some_and(|parent| look.entries.claim(parent).is_none());
    let replaced = cx.spec.replaced(&look.entries.claims);
    let is_as_planned = !has_lost_parent && replaced.map(|claim| claim.id) == us.record.replaces;
    let Some((kind, placements)) = wanted(cx.spec, look, holding).filter(|_| is_as_planned) else {
        return Ok(Commit::Outdated);
    };
    let mut record = record(cx.spec, kind, &placements, look);
    let needs_release = cannot_await_cuda(&record, us, look);
    if needs_release {
        record.hold = Some(HoldMode::UntilExec);
    }
    if let Some(replaced) = replaced {
        take_place_of(replaced, &mut record, look);
    }
    // A repeated pick keeps its id, by which its steps and the exported variables know it.
    let id = us.record.replaces.unwrap_or(look.us.id);
    let Some(mut claim) = transaction.claim(id, &as_filed(&record, &placements))? else { return Ok(Commit::Outdated) };
    if replaced.is_some() {
        // The process relied on its claim before we came, and still does if we fail from here on.
        claim.persist();
    } else if kind != ClaimKind::Gathering && us.record.parent.is_none() {
        transaction.count_turn(&record, &look.entries.tickets);
    }
    drop(transaction);
    holding.gathered = None;

    if needs_release {
        await_release(cx, &record, replaced, look, observer)?;
    }

    if !holding.hold(&placements, look)? {
        return Err(Delay::Outrun.into());
    }
    if kind != ClaimKind::Gathering {
        return Ok(Commit::Claimed(claim, Box::new(record)));
    }
    holding.gathered = (!placements.is_empty()).then_some(Gathered { claim, gpus: record.gpus });
    Ok(Commit::Gathered)
}

fn record(spec: &ClaimSpec<'_>, kind: ClaimKind, placements: &[Placement], look: &Look) -> ClaimRecord {
    let share = |&Placement { gpu, mib, whole, parent, .. }: &Placement| Share {
        uuid: look.snapshot.gpus[gpu].uuid.clone(),
        mib,
        whole,
        parent,
    };
    let gpus: Vec<Share> = placements.iter().map(share).collect();
    let is_final = kind != ClaimKind::Gathering;
    let granted = Moment::now();
    ClaimRecord {
        format: FORMAT,
        boot: boot_id().to_owned(),
        holder: if is_final { spec.holder } else { Some(Identity::of(std::process::id())) },
        until: spec.span.filter(|_| is_final).map(|span| (granted + span).min(spec.latest_end)),
        shared_outside: gpus.iter().filter(|it| is_shared_outside(it, look)).map(|it| it.uuid.clone()).collect(),
        gpus,
        kind,
        label: spec.label.clone(),
        granted,
        slurm_job: slurm::job(),
        used_before: Vec::new(),
        hold: if is_final { spec.hold } else { Some(HoldMode::UntilCuda) },
        keep_warm: spec.keep_warm && is_final,
        place: look.own_verdict().map(|verdict| verdict.place).unwrap_or_default(),
    }
}

/// Whether `share` is all of an enclosing job's part of a GPU, but not all of the GPU.
fn is_shared_outside(share: &Share, look: &Look) -> bool {
    let job = share.parent.and_then(|id| look.entries.claim(id)).filter(|it| it.record.kind != ClaimKind::Reservation);
    let shares_gpu = |job: &Claim| {
        job.record.shared_outside.contains(&share.uuid) || job.share_of(&share.uuid).is_some_and(|(it, _)| !it.whole)
    };
    share.whole && job.is_some_and(shares_gpu)
}

/// Whether this picks from a reservation for a process that may be on the GPU already. The keeper would
/// never see it arrive, and it may allocate as soon as we return, so the memory must be free by then.
fn cannot_await_cuda(record: &ClaimRecord, us: &Waiter, look: &Look) -> bool {
    let is_reserved = |share: &&Share| {
        share.parent.and_then(|id| look.entries.claim(id)).is_some_and(|it| it.record.kind == ClaimKind::Reservation)
    };
    let may_be_there = |share: &Share| {
        let mut listed = look.snapshot.gpus.iter().filter(|gpu| gpu.uuid == share.uuid).flat_map(Gpu::listed);
        listed.any(|process| !look.snapshot.pids_are_ours || us.record.processes.contains(&process.pid))
    };
    record.kind == ClaimKind::Pick && record.gpus.iter().filter(is_reserved).any(may_be_there)
}

/// A keeper reports memory as released just before it is. A job's start covers that gap, but a running
/// process has none, so this waits until the driver shows the memory as free.
fn await_release(
    cx: Context<'_>,
    record: &ClaimRecord,
    replaced: Option<&Claim>,
    look: &Look,
    observer: &mut Observer<'_>,
) -> Result<()> {
    let free = |snapshot: &Snapshot, gpu: &Uuid| Some(snapshot.gpus[snapshot.position(gpu)?].memory.free);
    let expected = |share: &Share| {
        let held = look.entries.claim(share.parent?)?.share_of(&share.uuid)?.1.held;
        let had = replaced.and_then(|claim| claim.share_of(&share.uuid)).map_or(Mib::ZERO, |(had, _)| had.mib);
        let due = if share.whole { held } else { held.min(share.mib - had) };
        Some(share.mib.min(free(&look.snapshot, &share.uuid)? + due))
    };
    let patience = Moment::after(RELEASE_PATIENCE);
    while let Ok((snapshot, _)) = observer.driver.snapshot(Extras { load: false, links: false })
        && record.gpus.iter().any(|share| free(&snapshot, &share.uuid) < expected(share))
        && !patience.has_passed()
    {
        cx.signals.sleep(&[], Moment::after(Duration::from_millis(2)))?;
    }
    cx.signals.check()
}

/// What a holder has allocated already will count as the claim's, so it must not eat into the promise.
fn as_filed(record: &ClaimRecord, placements: &[Placement]) -> ClaimRecord {
    let mut filed = record.clone();
    if record.holder.is_some() && placements.iter().any(|placement| placement.used_before > Mib::ZERO) {
        filed.used_before = placements.iter().map(|placement| placement.used_before).collect();
        filed.gpus.iter_mut().zip(&filed.used_before).for_each(|(share, &used)| share.mib = share.mib + used);
    }
    filed
}

/// Claims are read oldest first, so `record` must stay between those that it draws on and its steps. Its
/// time must change all the same: by that alone, every version sees under the lock that a claim has changed.
fn take_place_of(replaced: &Claim, record: &mut ClaimRecord, look: &Look) {
    let parents = record.gpus.iter().filter_map(|share| look.entries.claim(share.parent?));
    let latest = parents.map(|parent| parent.record.granted).fold(replaced.record.granted, Moment::max);
    (record.granted, record.place) = (latest + Duration::from_nanos(1), replaced.record.place);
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
