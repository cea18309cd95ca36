//! The machine as `status` shows it, before it is laid out as a table or as JSON.

use std::collections::HashMap;
use std::time::Duration;

use super::names::Names;
use super::reason::Teller;
use crate::gpu::{Gpu, Role};
use crate::grant::Id;
use crate::ledger::{Claim, Waiter};
use crate::policy::card::Card;
use crate::policy::{self, Scene, fit, order};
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
        self.used > self.promise && !self.whole && self.claim.record.kind != crate::ledger::format::Kind::Reservation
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
    pub scene: &'a Scene<'a>,
    pub gpus: Vec<GpuRow<'a>>,
    /// With their users' names.
    pub claims: Vec<(&'a Claim, String)>,
    /// In order of turns, the suspended last.
    pub queue: Vec<WaiterRow>,
}

impl<'a> Overview<'a> {
    pub fn new(scene: &'a Scene<'a>, mut waiters: Vec<Waiter>, names: &Names<'_>) -> Self {
        let verdicts = policy::plan(scene, None);
        let places: HashMap<Id, usize> =
            order::rotation(scene.entries).iter().enumerate().map(|(place, ticket)| (ticket.id, place)).collect();
        waiters.sort_by_key(|waiter| (waiter.is_suspended, places.get(&waiter.ticket.id).copied()));
        let row = |waiter: Waiter| {
            let reason = match policy::verdict_for(&verdicts, scene.entries, waiter.ticket.id) {
                _ if waiter.is_suspended => "suspended, or stuck in the driver; others go first meanwhile".to_owned(),
                Some(verdict) => Teller { scene, names }.story(verdict, waiter.ticket.id).text,
                None => "asked for by a later version of gpurun".to_owned(),
            };
            WaiterRow {
                user: names.user(waiter.ticket.user),
                waited: scene.now - waiter.ticket.arrived,
                reason,
                waiter,
            }
        };
        Self {
            scene,
            gpus: Card::all(scene).iter().map(|card| gpu_row(card, scene, names)).collect(),
            claims: scene.entries.claims.iter().map(|claim| (claim, names.user(claim.user))).collect(),
            queue: waiters.into_iter().map(row).collect(),
        }
    }
}

fn gpu_row<'a>(card: &Card<'a>, scene: &Scene<'a>, names: &Names<'_>) -> GpuRow<'a> {
    let gpu = card.gpu;
    let processes = gpu.listed().iter().zip(&card.attributed).map(|(listed, &claim)| {
        let pid = Some(listed.pid).filter(|_| scene.snapshot.pids_are_ours);
        ProcessRow {
            pid: listed.pid,
            user: pid.and_then(process::owner).map(|owner| names.user(owner.uid)),
            name: pid.and_then(process::name).map(|name| escape(&name, 32)),
            used: listed.used,
            role: listed.role,
            claim,
            is_bare_context: listed.role == Role::Compute && listed.used.is_some_and(|used| used <= BARE_CONTEXT),
        }
    });
    let tenants = card.tenants();
    let is_within =
        |tenant: usize, outer: usize| std::iter::successors(Some(tenant), |&t| card.parent(t)).any(|t| t == outer);
    let shares = tenants.iter().enumerate().filter_map(|(position, tenant)| {
        Some(ShareRow {
            claim: scene.entries.claim(tenant.id)?,
            user: names.user(tenant.user),
            promise: tenant.promise,
            whole: tenant.whole,
            used: (position..tenants.len())
                .filter(|&inner| is_within(inner, position))
                .map(|inner| tenants[inner].used)
                .sum(),
            held: tenant.held,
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
