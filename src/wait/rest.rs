//! Sleeping between looks, for exactly as long as nothing that matters happens.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use super::entry::Standing;
use super::look::Look;
use super::{Delay, Wait};
use crate::error::Result;
use crate::gpu::reader::Reader;
use crate::ledger::wake::Wake;
use crate::ledger::{Ledger, Reach};
use crate::policy::{Decision, Verdict};
use crate::sys::process::pidfd;
use crate::units::Moment;

/// The usual time between looks, for what no event announces.
pub const TICK: Duration = Duration::from_secs(1);
/// How often a waiter that does not look shows that it is not suspended.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// With the 3.5 s after which a lead counts as suspended, this keeps its relief within 5 s.
const FOLLOWER_TICK: Duration = Duration::from_millis(1400);

impl Wait<'_> {
    /// Returns when the next look is due.
    pub(super) fn rest(&mut self, mut look: Look) -> Result<()> {
        let standing = self.entry.standing(&look.ledger, &look.entries.tickets)?;
        if standing.is_lead() {
            let us = self.entry.waiter.ticket;
            if look.entries.tickets.iter().any(|ticket| us.precedes(ticket)) {
                look.ledger.regroup(&mut look.entries, &self.entry.waiter, Reach::Everyone)?;
                self.judge(&mut look);
            }
            let is_ours = |verdict: &&Verdict| {
                verdict.waiter != us.id && look.entries.lines[verdict.line].head.ticket.shares_scope(&us)
            };
            for verdict in look.verdicts.iter().filter(is_ours).filter(|verdict| has_to_act(verdict, &look)) {
                self.entry.ring(verdict.waiter, Wake::YourTurn);
            }
        }
        let is_settling = matches!(self.own_decision(&look), Some(Decision::Wait { is_settling: true, .. }));
        let is_active = is_settling || self.gathered.is_some() || !self.entry.waiter.record.closes.is_empty();
        let next_look = self.spec.options.interval.map(|interval| look.taken + interval);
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
            self.reporter.tick();
        }
        Ok(())
    }

    /// Leaves the watching to the lead. Each follower checks only on the one ahead of it, which is
    /// enough: while that one lives, somebody leads.
    fn follow(&mut self, mut ledger: Ledger, mut standing: Standing) -> Result<()> {
        let next_look = Moment::after(if self.reporter.is_live() { TICK } else { FOLLOWER_TICK });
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
            let sources: Vec<BorrowedFd<'_>> = exits.iter().map(OwnedFd::as_fd).chain(self.entry.bell()).collect();
            let mut was_woken = self.signals.sleep(&sources, tick.min(self.deadline))?.is_some();
            while !was_woken && !standing.is_in_front() && !self.deadline.has_passed() && !self.reporter.is_live() {
                self.entry.touch();
                if !ledger.was_heard_from(standing.ahead[0].ticket) || !self.entry.is_filed() {
                    break;
                }
                was_woken = self.signals.sleep(&sources, Moment::after(HEARTBEAT).min(self.deadline))?.is_some();
            }
            self.show_life();
            if self.entry.hear() == Some(Wake::YourTurn)
                || self.deadline.has_passed()
                || (standing.is_in_front() && next_look.has_passed())
            {
                return Ok(());
            }
            ledger = Ledger::open(&self.path)?;
            self.entry.file(&ledger)?;
            standing = self.entry.standing(&ledger, &ledger.tickets()?)?;
            if standing.is_lead() {
                return Ok(());
            } else if !standing.is_in_front() {
                self.tell(&Delay::Backlog(standing.backlog));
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
