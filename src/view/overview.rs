//! The machine as `status` shows it, before it is laid out as a table or as JSON.

use std::collections::HashMap;
use std::time::Duration;

use super::names::Names;
use super::reason::{Explainer, UNSEEN};
use crate::error::Result;
use crate::gpu::{Gpu, Process, Role};
use crate::grant::Id;
use crate::ledger::format::ClaimKind;
use crate::ledger::{Claim, Waiter};
use crate::policy::card::Card;
use crate::policy::order::Order;
use crate::policy::{self, Extent, PolicyInput, Verdict, fit};
use crate::sys::process;
use crate::text::escape;
use crate::units::Mib;

/// A context alone takes 250 to 600 MiB, by card and CUDA version.
const BARE_CONTEXT: Mib = Mib(640);

pub struct ProcessRow {
    pub pid: u32,
    pub user: Option<String>,
    pub name: Option<String>,
    pub used: Option<Mib>,
    pub role: Role,
    pub claim: Option<Id>,
    pub is_bare_context: bool,
    /// The claims that it runs under and that lack this GPU, innermost first.
    pub strayed_from: Vec<Id>,
}

pub struct ShareRow<'a> {
    pub claim: &'a Claim,
    pub user: String,
    pub promise: Mib,
    pub whole: bool,
    /// By its own processes and by those of claims that draw on it.
    pub used: Mib,
    pub held: Mib,
    pub is_drawn_from_another: bool,
}

impl ShareRow<'_> {
    pub fn is_over(&self) -> bool {
        self.used > self.promise && !self.whole && self.claim.record.kind != ClaimKind::Reservation
    }
}

/// total = reserved + `in_processes` + `unattributed` + `free`
pub struct GpuRow<'a> {
    pub gpu: &'a Gpu,
    pub in_processes: Mib,
    pub unattributed: Mib,
    pub free: Mib,
    pub available: Mib,
    pub is_idle: bool,
    pub processes: Vec<ProcessRow>,
    pub shares: Vec<ShareRow<'a>>,
}

pub struct WaiterRow {
    pub waiter: Waiter,
    pub user: String,
    pub waited: Duration,
    pub reason: String,
}

pub struct Overview<'a> {
    pub input: &'a PolicyInput<'a>,
    pub gpus: Vec<GpuRow<'a>>,
    /// With their users' names.
    pub claims: Vec<(&'a Claim, String)>,
    /// In order of turns, the suspended last.
    pub queue: Vec<WaiterRow>,
}

impl<'a> Overview<'a> {
    pub fn new(input: &'a PolicyInput<'a>, mut waiters: Vec<Waiter>, names: &Names<'_>) -> Result<Self> {
        let plan = policy::plan(*input, None, Extent::Everyone)?;
        let by_id: HashMap<Id, &Verdict> = plan.verdicts.iter().map(|verdict| (verdict.id(), verdict)).collect();
        let blocked = plan.verdicts.iter().filter(|verdict| !verdict.takes_turn());
        let by_line: HashMap<_, &Verdict> = blocked.map(|verdict| (verdict.waiter.ticket.line(), verdict)).collect();
        let rotation = Order::new(*input, None).rotation()?;
        let places: HashMap<Id, usize> =
            rotation.iter().enumerate().map(|(place, ticket)| (ticket.id, place)).collect();
        waiters
            .sort_by_key(|waiter| (waiter.is_suspended, places.get(&waiter.ticket.id).copied().unwrap_or(usize::MAX)));
        let row = |waiter: Waiter| {
            let reason = match by_id.get(&waiter.ticket.id).or_else(|| by_line.get(&waiter.ticket.line())) {
                _ if waiter.is_suspended => "suspended, or stuck in the driver; others go first meanwhile".to_owned(),
                _ if waiter.record.request.is_none() => "asked for by a later version of gpurun".to_owned(),
                Some(verdict) => Explainer { input, plan: &plan, names }.message(verdict).text,
                None => UNSEEN.to_owned(),
            };
            WaiterRow {
                user: names.user(waiter.ticket.user),
                waited: input.now - waiter.ticket.arrived,
                reason,
                waiter,
            }
        };
        Ok(Self {
            input,
            gpus: Card::all(input).iter().map(|card| gpu_row(card, input, names)).collect(),
            claims: input.entries.claims.iter().map(|claim| (claim, names.user(claim.user))).collect(),
            queue: waiters.into_iter().map(row).collect(),
        })
    }

    /// The GPUs outside a claim that its job is on.
    pub fn strayed_to(&self, claim: Id) -> impl Iterator<Item = &'a Gpu> {
        let has_stray =
            move |row: &&GpuRow<'_>| row.processes.iter().any(|process| process.strayed_from.contains(&claim));
        self.gpus.iter().filter(has_stray).map(|row| row.gpu)
    }
}

fn strayed_from(process: &Process, gpu: &Gpu, input: &PolicyInput<'_>) -> Vec<Id> {
    let mut keepers = input.entries.claims.iter().flat_map(|claim| &claim.kept).filter_map(|kept| kept.keeper);
    // These two work for others than the job that they happen to run under.
    if process.role == Role::MpsServer || keepers.any(|keeper| keeper == process.pid) {
        return Vec::new();
    }
    let owners = || input.owners.get(&process.pid).into_iter().flatten().filter_map(|&id| input.entries.claim(id));
    let has_gpu = |claim: &Claim| claim.share_of(&gpu.uuid).is_some();
    // One shell can have several picks side by side, and its processes may use any of them.
    let is_covered = owners().any(has_gpu);
    owners()
        .take_while(|claim| !has_gpu(claim))
        .filter(|claim| !(is_covered && claim.record.kind == ClaimKind::Pick))
        .map(|claim| claim.id)
        .collect()
}

fn gpu_row<'a>(card: &Card<'a>, input: &PolicyInput<'a>, names: &Names<'_>) -> GpuRow<'a> {
    let gpu = card.gpu;
    let processes = gpu.listed().iter().zip(&card.attributed).map(|(listed, &claim)| {
        let pid = Some(listed.pid).filter(|_| input.snapshot.pids_are_ours);
        ProcessRow {
            pid: listed.pid,
            user: pid.and_then(process::owner).map(|owner| names.user(owner.uid)),
            name: pid.and_then(process::name).map(|name| escape(&name, 32)),
            used: listed.used,
            role: listed.role,
            claim,
            is_bare_context: listed.role == Role::Compute && listed.used.is_some_and(|used| used <= BARE_CONTEXT),
            strayed_from: strayed_from(listed, gpu, input),
        }
    });
    let claims = card.claims();
    let is_within =
        |on_card: usize, outer: usize| std::iter::successors(Some(on_card), |&t| card.parent(t)).any(|t| t == outer);
    let shares = claims.iter().enumerate().filter_map(|(position, on_card)| {
        Some(ShareRow {
            claim: input.entries.claim(on_card.id)?,
            user: names.user(on_card.user),
            promise: on_card.promise,
            whole: on_card.whole,
            used: (position..claims.len())
                .filter(|&inner| is_within(inner, position))
                .map(|inner| claims[inner].used)
                .sum(),
            held: on_card.held,
            is_drawn_from_another: card.parent(position).is_some(),
        })
    });
    let in_processes: Mib = gpu.listed().iter().filter_map(|listed| listed.used).sum();
    let free = gpu.memory.free.min(gpu.memory.usable() - in_processes);
    GpuRow {
        gpu,
        in_processes,
        unattributed: gpu.memory.usable() - in_processes - free,
        free,
        available: card.available(),
        is_idle: fit::is_idle(card),
        processes: processes.collect(),
        shares: shares.collect(),
    }
}
