//! Sleeping between looks, for exactly as long as nothing that matters happens.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::context::Context;
use super::decide::Decider;
use super::delay::Delay;
use super::entry::{QueueEntry, Standing};
use super::exits::{Coverage, Exits};
use super::holding::Holding;
use super::look::Look;
use super::observe::Observer;
use super::schedule::{self, Situation};
use crate::error::Result;
use crate::grant::Uuid;
use crate::ledger::wake::Wake;
use crate::ledger::{Ledger, Reach};
use crate::policy::{Decision, PolicyInput, Verdict};
use crate::sys::process::pidfd;
use crate::timing::{HEARTBEAT, RELIEF_TICK, SHORT_TICK, TICK};
use crate::units::Moment;

/// Memory that keeps changing to no avail wakes us this often in a row, and then once in `SHORT_TICK`.
const BURST: u32 = 20;

/// What has to be kept alive, or let go, during a sleep.
pub struct Upkeep<'a, 'b> {
    pub entry: &'b mut QueueEntry,
    pub observer: &'b mut Observer<'a>,
    pub holding: &'b mut Holding<'a>,
}

impl Upkeep<'_, '_> {
    fn heartbeat(&mut self) {
        self.entry.touch();
        self.holding.heartbeat();
    }
}

pub struct Sleeper<'a> {
    cx: Context<'a>,
    exits: Exits,
    /// Runs ahead of the clock while changes of memory keep waking us.
    stirred: Moment,
}

impl<'a> Sleeper<'a> {
    pub fn new(cx: Context<'a>) -> Self {
        Self { cx, exits: Exits::default(), stirred: Moment(0) }
    }

    /// Returns when the next look is due.
    pub fn sleep(&mut self, mut look: Look, decider: &mut Decider, mut upkeep: Upkeep<'_, '_>) -> Result<()> {
        let entry = &*upkeep.entry;
        let standing = entry.standing(&look.ledger, &look.entries.tickets)?;
        if standing.is_lead() {
            let us = entry.waiter.ticket;
            if look.entries.tickets.iter().any(|ticket| us.precedes(ticket)) {
                look.ledger.regroup(&mut look.entries, &entry.waiter, Reach::Everyone)?;
                decider.decide(&mut look);
            }
            let is_ours = |verdict: &&Verdict| {
                verdict.waiter != us.id && look.entries.lines[verdict.line].head.ticket.shares_scope(&us)
            };
            for verdict in look.verdicts.iter().filter(is_ours).filter(|verdict| has_to_act(verdict, &look)) {
                entry.wake(verdict.waiter, Wake::YourTurn);
            }
        }
        let is_settling = matches!(look.own_decision(), Some(Decision::Wait { is_settling: true, .. }));
        let is_active = is_settling || upkeep.holding.gathered.is_some() || !entry.waiter.record.closes.is_empty();
        let next_look = self.cx.spec.options.interval.map(|interval| look.taken + interval);
        if !standing.is_lead() && !is_active {
            decider.stop_watching();
            self.follow(&look.usable(), look.ledger, standing, &mut upkeep)?;
        } else if next_look.is_none() {
            self.watch(&look, decider.next_settled(), &upkeep)?;
        }
        next_look.map_or(Ok(()), |next_look| self.pause(next_look, &mut upkeep))
    }

    /// Until a wake-up, the exit of a job or a GPU process, or memory coming free.
    fn watch(&mut self, look: &Look, next_settled: Moment, upkeep: &Upkeep<'_, '_>) -> Result<()> {
        let situation = Situation {
            us: upkeep.entry.waiter.ticket,
            look_cost: look.taken - look.began,
            must_see_breaks: !self.cx.spec.options.stable_for.is_zero(),
            has_more_to_say: self.cx.reporter.has_more_to_say(),
            is_restless: self.stirred > Moment::after(SHORT_TICK * BURST),
        };
        let plan =
            schedule::for_watcher(&PolicyInput { now: Moment::now(), ..look.input() }, &look.verdicts, situation);
        let next_poll = match self.exits.watch(plan.exits) {
            Coverage::All => Moment::NEVER,
            Coverage::Partial => Moment::after(schedule::affordable(SHORT_TICK, situation.look_cost)),
            Coverage::Ended => return Ok(()),
        };
        let until = plan.until.min(next_poll).min(next_settled).min(self.cx.spec.deadline());
        let mut sources = self.exits.sources();
        let memory = upkeep.observer.watch(plan.memory).map(|memory| {
            sources.push(memory);
            sources.len() - 1
        });
        sources.extend(upkeep.entry.wake_socket());
        let stamp = look.ledger.stamp();
        let woken_by = loop {
            let woken_by = self.cx.signals.sleep(&sources, until.min(Moment::after(HEARTBEAT)))?;
            // Those in other network namespaces cannot wake us.
            if woken_by.is_some() || until.has_passed() || look.ledger.stamp() != stamp || !upkeep.entry.is_filed() {
                break woken_by;
            }
            upkeep.entry.touch();
        };
        self.exits.finish(woken_by);
        if woken_by.is_some() && woken_by == memory {
            self.stirred = self.stirred.max(Moment::now()) + SHORT_TICK;
        }
        upkeep.entry.receive();
        Ok(())
    }

    /// Sleeps through everything but signals and the timeout.
    fn pause(&self, until: Moment, upkeep: &mut Upkeep<'_, '_>) -> Result<()> {
        let until = until.min(self.cx.spec.deadline());
        while !until.has_passed() {
            self.cx.signals.sleep(&[], until.min(Moment::after(TICK)))?;
            upkeep.heartbeat();
            self.cx.reporter.tick();
        }
        Ok(())
    }

    /// Leaves the watching to the lead. Each follower checks only on the one ahead of it, which is
    /// enough: while that one lives, somebody leads.
    fn follow(
        &self,
        usable: &[Uuid],
        mut ledger: Ledger,
        mut standing: Standing,
        upkeep: &mut Upkeep<'_, '_>,
    ) -> Result<()> {
        let (Context { signals, reporter, .. }, deadline) = (self.cx, self.cx.spec.deadline());
        let next_look = Moment::after(if reporter.is_live() { TICK } else { RELIEF_TICK });
        loop {
            let (tick, watched) = if standing.is_in_front() {
                upkeep.observer.open_driver()?;
                upkeep.holding.start_keeper(usable)?;
                (next_look, standing.ahead.len())
            } else {
                upkeep.observer.close_driver();
                upkeep.holding.release();
                (Moment::after(HEARTBEAT), 1)
            };
            let entry = &*upkeep.entry;
            let exits: Vec<OwnedFd> =
                standing.ahead.iter().take(watched).filter_map(|waiter| pidfd(waiter.pid?).ok()).collect();
            let sources: Vec<BorrowedFd<'_>> = exits.iter().map(OwnedFd::as_fd).chain(entry.wake_socket()).collect();
            let mut was_woken = signals.sleep(&sources, tick.min(deadline))?.is_some();
            while !was_woken && !standing.is_in_front() && !deadline.has_passed() && !reporter.is_live() {
                entry.touch();
                if !ledger.was_heard_from(standing.ahead[0].ticket) || !entry.is_filed() {
                    break;
                }
                was_woken = signals.sleep(&sources, Moment::after(HEARTBEAT).min(deadline))?.is_some();
            }
            upkeep.heartbeat();
            let is_look_due = deadline.has_passed() || (standing.is_in_front() && next_look.has_passed());
            if upkeep.entry.receive() == Some(Wake::YourTurn) || is_look_due {
                return Ok(());
            }
            ledger = Ledger::open(self.cx.ledger_path)?;
            upkeep.entry.file(&ledger)?;
            standing = upkeep.entry.standing(&ledger, &ledger.tickets()?)?;
            if standing.is_lead() {
                return Ok(());
            } else if !standing.is_in_front() {
                self.cx.progress.report_delay(&Delay::Backlog(standing.backlog));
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
