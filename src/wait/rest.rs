//! Sleeping between looks, for exactly as long as nothing that matters happens.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;

use super::look::Look;
use super::seat::Standing;
use super::{Setback, Wait};
use crate::error::Result;
use crate::gpu::reader::{Reader, Watch};
use crate::ledger::Ledger;
use crate::ledger::bell::Ring;
use crate::policy::{Decision, Obstacle, Verdict};
use crate::sys::process::pidfd;
use crate::units::{Mib, Moment};

/// The longest between looks, for what no event announces.
const TICK: Duration = Duration::from_secs(1);
/// The same where a job's exit or the load has to be polled for.
const SHORT_TICK: Duration = Duration::from_millis(100);
/// How often a sleeper shows that it is not suspended.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
const MOST_EXITS_WATCHED: usize = 256;
/// Memory that keeps changing to no avail wakes us this often in a row, and then once in `SHORT_TICK`.
const BURST: u32 = 20;

impl Wait<'_> {
    /// Returns when the next look is due.
    pub(super) fn rest(&mut self, look: Look) -> Result<()> {
        let standing = self.seat.standing(&look.ledger, &look.entries.tickets)?;
        if standing.is_lead() {
            let us = self.seat.waiter.ticket;
            let is_ours = |verdict: &&Verdict| {
                verdict.waiter != us.id && look.entries.lines[verdict.line].head.ticket.shares_scope(&us)
            };
            for verdict in look.verdicts.iter().filter(is_ours).filter(|verdict| has_to_act(verdict, &look)) {
                self.seat.ring(verdict.waiter, Ring::YourTurn);
            }
        }
        let is_settling = matches!(self.own_decision(&look), Some(Decision::Wait { is_settling: true, .. }));
        let is_active = is_settling || self.gathered.is_some() || !self.seat.waiter.record.closes.is_empty();
        let next_look = self.wish.ask.interval.map(|interval| look.taken + interval);
        if !standing.is_lead() && !is_active {
            self.streaks.forget();
            self.follow(look.ledger, standing)?;
        } else if next_look.is_none() {
            self.watch(&look)?;
        }
        next_look.map_or(Ok(()), |next_look| self.pause(next_look))
    }

    /// Sleeps through everything but signals and the timeout.
    pub(super) fn pause(&mut self, until: Moment) -> Result<()> {
        while !until.min(self.deadline).has_passed() {
            self.signals.sleep(&[], until.min(self.deadline).min(Moment::after(TICK)))?;
            self.show_life();
            self.voice.tick();
        }
        Ok(())
    }

    /// Wakes on a ring, on the exit of any job or GPU process, and on memory coming free.
    fn watch(&mut self, look: &Look) -> Result<()> {
        let gpus = || look.snapshot.gpus.iter().filter(|gpu| gpu.fault.is_none() && self.is_wanted(&gpu.uuid, look));
        let claims = || {
            look.entries
                .claims
                .iter()
                .filter(|claim| claim.id != self.seat.id() && gpus().any(|gpu| claim.share_of(&gpu.uuid).is_some()))
        };
        let listed =
            gpus().flat_map(|gpu| gpu.listed()).map(|process| process.pid).filter(|_| look.snapshot.pids_are_ours);
        let mut pids: Vec<u32> = claims().filter_map(|claim| claim.pid).chain(listed).collect();
        let mut must_poll = claims().any(|claim| claim.pid.is_none() && claim.record.holder.is_some())
            || pids.len() > MOST_EXITS_WATCHED;
        let next_expiry = claims().filter_map(|claim| claim.record.until).min().unwrap_or(Moment::NEVER);
        let must_see_breaks = !self.wish.ask.stable_for.is_zero();
        let watches: Vec<Watch> = gpus()
            .map(|gpu| {
                // The system's own free memory never stands still.
                let noise = if gpu.memory.is_unified { Mib(256) } else { Mib::ZERO };
                let below = if must_see_breaks { gpu.memory.free - noise } else { Mib::ZERO };
                Watch { gpu: gpu.uuid.clone(), below, above: gpu.memory.free + noise }
            })
            .collect();

        // The driver may go on listing a dead process. Each exit wakes us once.
        self.ended.retain(|pid| pids.contains(pid));
        pids.retain(|pid| !self.ended.contains(pid));
        let mut exits: Vec<(u32, OwnedFd)> = Vec::new();
        for pid in pids.into_iter().take(MOST_EXITS_WATCHED) {
            match pidfd(pid) {
                Ok(exit) => exits.push((pid, exit)),
                Err(Errno::ESRCH) => {
                    self.ended.push(pid);
                    return Ok(());
                }
                Err(_) => must_poll = true,
            }
        }

        let hangs_on_load = |verdict: &Verdict| {
            let is_about_load = |obstacle| {
                matches!(obstacle, Some(Obstacle::Loaded { .. } | Obstacle::Starting(_) | Obstacle::Settling))
            };
            verdict.reason().each.iter().any(|&(_, obstacle)| is_about_load(obstacle))
        };
        let is_restless = self.stirred > Moment::after(SHORT_TICK * BURST);
        let tick = if must_poll || is_restless || look.verdicts.iter().any(hangs_on_load) { SHORT_TICK } else { TICK };
        let until = Moment::after(tick.max(self.look_cost * 10).min(TICK))
            .min(self.deadline)
            .min(next_expiry)
            .min(self.streaks.next_ripe(self.wish.ask.stable_for));

        let memory = self.reader.as_ref().filter(|_| !is_restless).map(|reader| reader.watch(watches));
        let sources: Vec<BorrowedFd<'_>> =
            exits.iter().map(|(_, exit)| exit.as_fd()).chain(memory).chain(self.seat.bell()).collect();
        match self.signals.sleep(&sources, until)? {
            Some(source) if source < exits.len() => self.ended.push(exits[source].0),
            Some(source) if source == exits.len() && memory.is_some() => {
                self.stirred = self.stirred.max(Moment::now()) + SHORT_TICK
            }
            _ => {}
        }
        self.seat.hear();
        Ok(())
    }

    /// By us or by anyone whom we watch for.
    fn is_wanted(&self, gpu: &crate::gpu::Uuid, look: &Look) -> bool {
        look.entries.lines.iter().any(|line| {
            line.head.ticket.shares_scope(&self.seat.waiter.ticket) && line.head.record.allowed.contains(gpu)
        })
    }

    /// Leaves the watching to the lead. Each follower checks only on the one ahead of it, which is
    /// enough: while that one lives, somebody leads.
    fn follow(&mut self, mut ledger: Ledger, mut standing: Standing) -> Result<()> {
        let next_look = Moment::after(TICK);
        loop {
            let (tick, watched) = if standing.is_in_front() {
                if self.reader.is_none() {
                    self.reader = Some(Reader::start()?);
                }
                self.start_keeper()?;
                (next_look, standing.ahead.len())
            } else {
                (self.reader, self.keeper) = (None, None);
                (Moment::after(HEARTBEAT), 1)
            };
            let exits: Vec<OwnedFd> =
                standing.ahead.iter().take(watched).filter_map(|waiter| pidfd(waiter.pid?).ok()).collect();
            let sources: Vec<BorrowedFd<'_>> = exits.iter().map(OwnedFd::as_fd).chain(self.seat.bell()).collect();
            let mut was_woken = self.signals.sleep(&sources, tick.min(self.deadline))?.is_some();
            while !was_woken && !standing.is_in_front() && !self.deadline.has_passed() && !self.voice.is_live() {
                self.seat.touch();
                if !ledger.was_heard_from(standing.ahead[0].ticket) || !self.seat.is_filed() {
                    break;
                }
                was_woken = self.signals.sleep(&sources, Moment::after(HEARTBEAT).min(self.deadline))?.is_some();
            }
            self.show_life();
            if self.seat.hear() == Some(Ring::YourTurn)
                || self.deadline.has_passed()
                || (standing.is_in_front() && next_look.has_passed())
            {
                return Ok(());
            }
            ledger = Ledger::open(&self.path)?;
            self.seat.file(&ledger)?;
            standing = self.seat.standing(&ledger, &ledger.tickets()?)?;
            if standing.is_lead() {
                return Ok(());
            } else if !standing.is_in_front() {
                self.tell(&Setback::Backlog(standing.backlog));
            }
        }
    }
}

/// Whether a waiter should start, or should change what it has closed or gathered.
fn has_to_act(verdict: &Verdict, look: &Look) -> bool {
    let head = &look.entries.lines[verdict.line].head;
    match &verdict.decision {
        Decision::Start { .. } => true,
        Decision::Wait { closes, gathers, .. } => {
            let is_unannounced = !closes.is_empty() && head.record.closes.is_empty();
            head.ticket.id == verdict.waiter
                && (is_unannounced || (!gathers.is_empty() && look.entries.claim(verdict.waiter).is_none()))
        }
    }
}
