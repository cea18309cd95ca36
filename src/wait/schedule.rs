//! What a waiter sleeps on, and for how long at most. Pure: no clock, file or driver.

use std::time::Duration;

use crate::gpu::Gpu;
use crate::gpu::reader::Watch;
use crate::ledger::Claim;
use crate::ledger::format::{Ticket, WaiterRecord};
use crate::policy::{Decision, Obstacle, PolicyInput, Verdict, Who};
use crate::timing::{LONG_TICK, SHORT_TICK, TICK};
use crate::units::{Mib, Moment};

/// What the waiter knows besides the look.
#[derive(Clone, Copy, Default)]
pub struct Situation {
    pub us: Ticket,
    /// It watches for its whole scope, and not just for itself.
    pub is_watcher: bool,
    pub look_cost: Duration,
    /// `--stable-for` must see memory go as well as come.
    pub must_see_breaks: bool,
    /// There is a live line to keep up, or a reason that the log has yet to get.
    pub has_more_to_say: bool,
    /// Free memory keeps changing to no avail.
    pub is_restless: bool,
}

/// Any of these ends the sleep.
pub struct Schedule {
    pub until: Moment,
    pub exits: Vec<u32>,
    pub memory: Vec<Watch>,
}

/// For one that watches the driver.
pub fn watching(input: &PolicyInput<'_>, verdicts: &[Verdict], situation: Situation) -> Schedule {
    let is_ours = |it: Ticket| {
        if situation.is_watcher { it.scope == situation.us.scope } else { it.line() == situation.us.line() }
    };
    // What stands in the way on each GPU, for us and for everyone whom we watch for.
    let obstacles: Vec<(usize, Option<Obstacle>)> = verdicts
        .iter()
        .filter(|verdict| is_ours(verdict.waiter.ticket))
        .flat_map(|verdict| verdict.reason().each.iter().copied())
        .collect();
    let is_wanted = |gpu: usize| obstacles.iter().any(|&(wanted, _)| wanted == gpu);
    let gpus: Vec<(usize, &Gpu)> =
        input.snapshot.gpus.iter().enumerate().filter(|&(at, gpu)| gpu.fault.is_none() && is_wanted(at)).collect();
    let is_relevant =
        |claim: &&Claim| claim.id != situation.us.id && gpus.iter().any(|(_, gpu)| claim.share_of(&gpu.uuid).is_some());
    let claims: Vec<&Claim> = input.entries.claims.iter().filter(is_relevant).collect();
    let listed = gpus.iter().flat_map(|(_, gpu)| gpu.listed()).filter(|_| input.snapshot.pids_are_ours);
    let exits = claims.iter().filter_map(|claim| claim.pid).chain(listed.map(|process| process.pid)).collect();

    let has_hidden_holder = claims.iter().any(|claim| claim.pid.is_none() && claim.record.holder.is_some());
    let any = |is_such: fn(Obstacle) -> bool| obstacles.iter().filter_map(|&(_, obstacle)| obstacle).any(is_such);
    let tick = if has_hidden_holder || situation.is_restless || any(needs_polling) {
        SHORT_TICK
    } else if is_queue_moving(verdicts) || situation.has_more_to_say || any(|it| it == Obstacle::Fault) {
        TICK
    } else {
        LONG_TICK
    };
    let expiries = claims.iter().filter_map(|claim| claim.record.until);
    let until = expiries.fold(input.now + affordable(tick, situation.look_cost), Moment::min);

    // Memory on a GPU that a claim keeps from us changes nothing until that claim ends.
    let hangs_on_memory = |gpu: usize| {
        obstacles.iter().any(|&(at, obstacle)| at == gpu && !matches!(obstacle, Some(Obstacle::Claimed(Who::Claim(_)))))
    };
    let watched = gpus.iter().filter(|&&(at, _)| hangs_on_memory(at) && !situation.is_restless);
    Schedule { until, exits, memory: watched.map(|(_, gpu)| range(gpu, situation.must_see_breaks)).collect() }
}

/// The time between the looks of one that leaves the watching to another. They keep its reason
/// current, and find what the watcher cannot see. They grow rarer so fast with the `backlog` of its
/// own user that a queue of any length costs less than two waiters at its front.
pub fn following(backlog: usize, has_live_line: bool) -> Duration {
    const LONGEST: Duration = Duration::from_secs(3600);
    let rank = u32::try_from(backlog + 1).unwrap_or(u32::MAX);
    (if has_live_line { TICK } else { LONG_TICK }).saturating_mul(rank.saturating_mul(rank)).min(LONGEST)
}

/// Looks that are slow are made less often, so that they take a tenth of the time.
pub fn affordable(tick: Duration, look_cost: Duration) -> Duration {
    tick.max((look_cost * 10).min(TICK))
}

fn needs_polling(obstacle: Obstacle) -> bool {
    matches!(obstacle, Obstacle::Loaded { .. } | Obstacle::Starting(_) | Obstacle::Settling)
}

/// A waiter that has its turn, or has closed GPUs, may be suspended without a word.
fn is_queue_moving(verdicts: &[Verdict]) -> bool {
    let is_taken_at_its_word = |record: &WaiterRecord| !record.closes.is_empty() || record.request.is_none();
    let keeps_gpus = |decision: &Decision| match decision {
        Decision::Start { .. } => true,
        Decision::Wait { closes, gathers, is_settling, .. } => {
            *is_settling || !closes.is_empty() || !gathers.is_empty()
        }
    };
    verdicts.iter().any(|verdict| is_taken_at_its_word(&verdict.waiter.record) || keeps_gpus(&verdict.decision))
}

fn range(gpu: &Gpu, must_see_breaks: bool) -> Watch {
    // The system's own free memory never stands still.
    let noise = if gpu.memory.is_unified { Mib(256) } else { Mib::ZERO };
    Watch {
        gpu: gpu.uuid.clone(),
        below: if must_see_breaks { gpu.memory.free - noise } else { Mib::ZERO },
        above: gpu.memory.free + noise,
    }
}
