//! The lead's sleep: until a ring, the exit of a job or a GPU process, or memory coming free.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;

use super::Wait;
use super::look::Look;
use super::rest::{HEARTBEAT, TICK};
use crate::error::Result;
use crate::gpu::Gpu;
use crate::gpu::reader::Watch;
use crate::ledger::Claim;
use crate::ledger::format::WaiterRecord;
use crate::policy::{Decision, Obstacle, Who};
use crate::sys::process::pidfd;
use crate::units::{Mib, Moment};

/// Between looks, where an exit or the load has to be polled for.
const SHORT_TICK: Duration = Duration::from_millis(100);
/// Between looks, where events announce everything that we know to wait for.
const LONG_TICK: Duration = Duration::from_secs(8);
const MOST_EXITS_WATCHED: usize = 256;
/// Memory that keeps changing to no avail wakes us this often in a row, and then once in `SHORT_TICK`.
const BURST: u32 = 20;

impl Wait<'_> {
    pub(super) fn watch(&mut self, look: &Look) -> Result<()> {
        let obstacles = self.obstacles(look);
        let is_wanted = |gpu: usize| obstacles.iter().any(|&(wanted, _)| wanted == gpu);
        let gpus: Vec<(usize, &Gpu)> = look
            .snapshot
            .gpus
            .iter()
            .enumerate()
            .filter(|&(position, gpu)| gpu.fault.is_none() && is_wanted(position))
            .collect();
        let is_relevant = |claim: &&Claim| {
            claim.id != self.entry.id() && gpus.iter().any(|(_, gpu)| claim.share_of(&gpu.uuid).is_some())
        };
        let claims: Vec<&Claim> = look.entries.claims.iter().filter(is_relevant).collect();

        let listed = gpus
            .iter()
            .flat_map(|(_, gpu)| gpu.listed())
            .map(|process| process.pid)
            .filter(|_| look.snapshot.pids_are_ours);
        let pids: Vec<u32> = claims.iter().filter_map(|claim| claim.pid).chain(listed).collect();
        let Some((exits, has_all_exits)) = self.exits(pids) else { return Ok(()) };
        let has_hidden_holder = claims.iter().any(|claim| claim.pid.is_none() && claim.record.holder.is_some());
        let is_restless = self.stirred > Moment::after(SHORT_TICK * BURST);
        let tick =
            if has_hidden_holder || !has_all_exits || is_restless { SHORT_TICK } else { self.tick(look, &obstacles) };
        let expiries = claims.iter().filter_map(|claim| claim.record.until);
        let soonest = [
            Moment::after(tick.max((self.look_cost * 10).min(TICK))),
            self.streaks.next_ripe(self.spec.options.stable_for),
        ];
        let until = expiries.chain(soonest).fold(self.deadline, Moment::min);

        // Memory on a GPU that a claim keeps from us changes nothing until that claim ends.
        let hangs_on_memory = |gpu: usize| {
            obstacles
                .iter()
                .any(|&(at, obstacle)| at == gpu && !matches!(obstacle, Some(Obstacle::Claimed(Who::Claim(_)))))
        };
        let watches =
            gpus.iter().filter(|&&(position, _)| hangs_on_memory(position)).map(|(_, gpu)| self.range(gpu)).collect();
        let memory = self.reader.as_ref().filter(|_| !is_restless).map(|reader| reader.watch(watches));
        let sources: Vec<BorrowedFd<'_>> =
            exits.iter().map(|(_, exit)| exit.as_fd()).chain(memory).chain(self.entry.bell()).collect();
        let stamp = look.ledger.stamp();
        let woken_by = loop {
            let woken_by = self.signals.sleep(&sources, until.min(Moment::after(HEARTBEAT)))?;
            // Those in other network namespaces cannot ring.
            if woken_by.is_some() || until.has_passed() || look.ledger.stamp() != stamp || !self.entry.is_filed() {
                break woken_by;
            }
            self.entry.touch();
        };
        match woken_by {
            Some(source) if source < exits.len() => self.ended.push(exits[source].0),
            Some(source) if source == exits.len() && memory.is_some() => {
                self.stirred = self.stirred.max(Moment::now()) + SHORT_TICK
            }
            _ => {}
        }
        self.entry.hear();
        Ok(())
    }

    /// What stands in the way on each GPU, for us and for everyone whom we watch for.
    fn obstacles(&self, look: &Look) -> Vec<(usize, Option<Obstacle>)> {
        let ours = look
            .verdicts
            .iter()
            .filter(|verdict| look.entries.lines[verdict.line].head.ticket.shares_scope(&self.entry.waiter.ticket));
        ours.flat_map(|verdict| verdict.reason().each.iter().copied()).collect()
    }

    fn tick(&self, look: &Look, obstacles: &[(usize, Option<Obstacle>)]) -> Duration {
        let any = |is_such: fn(Obstacle) -> bool| obstacles.iter().filter_map(|&(_, obstacle)| obstacle).any(is_such);
        // A waiter that has its turn, or has closed GPUs, may be suspended without a word.
        let is_taken_at_its_word = |record: &WaiterRecord| !record.closes.is_empty() || record.request.is_none();
        let keeps_gpus = |decision: &Decision| match decision {
            Decision::Start { .. } => true,
            Decision::Wait { closes, gathers, is_settling, .. } => {
                *is_settling || !closes.is_empty() || !gathers.is_empty()
            }
        };
        let is_queue_moving = look.entries.lines.iter().any(|line| is_taken_at_its_word(&line.head.record))
            || look.verdicts.iter().any(|verdict| keeps_gpus(&verdict.decision));
        if any(|obstacle| matches!(obstacle, Obstacle::Loaded { .. } | Obstacle::Starting(_) | Obstacle::Settling)) {
            SHORT_TICK
        } else if is_queue_moving || self.reporter.has_more_to_say() || any(|obstacle| obstacle == Obstacle::Fault) {
            TICK
        } else {
            LONG_TICK
        }
    }

    /// Descriptors for these processes' exits, and whether there is one for each. `None` if one has just ended.
    fn exits(&mut self, mut pids: Vec<u32>) -> Option<(Vec<(u32, OwnedFd)>, bool)> {
        // The driver may go on listing a dead process. Each exit wakes us once.
        self.ended.retain(|pid| pids.contains(pid));
        pids.retain(|pid| !self.ended.contains(pid));
        let mut exits = Vec::new();
        for &pid in pids.iter().take(MOST_EXITS_WATCHED) {
            match pidfd(pid) {
                Err(Errno::ESRCH) => {
                    self.ended.push(pid);
                    return None;
                }
                exit => exits.extend(exit.map(|exit| (pid, exit))),
            }
        }
        let has_all = exits.len() == pids.len();
        Some((exits, has_all))
    }

    fn range(&self, gpu: &Gpu) -> Watch {
        // The system's own free memory never stands still.
        let noise = if gpu.memory.is_unified { Mib(256) } else { Mib::ZERO };
        let must_see_breaks = !self.spec.options.stable_for.is_zero();
        Watch {
            gpu: gpu.uuid.clone(),
            below: if must_see_breaks { gpu.memory.free - noise } else { Mib::ZERO },
            above: gpu.memory.free + noise,
        }
    }
}
