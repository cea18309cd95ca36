//! Keeps the user told why we wait.

use super::Wait;
use super::look::Look;
use crate::error::{Error, ErrorKind};
use crate::policy::{self, Decision, order};
use crate::units::{Moment, format_duration};
use crate::view::names::Names;
use crate::view::reason::{Explainer, WaitMessage};

/// A cause of waiting that is not the policy's.
pub enum Delay {
    DriverSilent,
    /// Retried for a while, then final.
    Passing(Error),
    LedgerBlocked(Option<u32>),
    /// Another program took the memory before our keeper could.
    Outrun,
    Backlog(usize),
}

impl Wait<'_> {
    pub(super) fn tell(&self, delay: &Delay) {
        let names = Names::new(self.signals);
        let text = match delay {
            Delay::DriverSilent => "the NVIDIA driver does not answer".to_owned(),
            Delay::Passing(error) => format!("{}; trying again", error.message),
            Delay::LedgerBlocked(Some(pid)) => {
                format!("the ledger is locked by {}, which may be stopped", names.process(*pid))
            }
            Delay::LedgerBlocked(None) => "the ledger is locked by a process in another PID namespace".to_owned(),
            Delay::Outrun => "another program took the memory before it could be held".to_owned(),
            Delay::Backlog(ahead) => format!("behind {ahead} earlier requests of yours"),
        };
        self.say(WaitMessage::new(text, std::mem::discriminant(delay)), || None);
    }

    pub(super) fn tell_reason(&self, look: &Look) {
        let Some(verdict) = policy::verdict_for(&look.verdicts, &look.entries, self.entry.id()) else { return };
        let input = look.input();
        let message = Explainer { input: &input, names: &Names::new(self.signals) }.message(verdict, self.entry.id());
        let place = || {
            let queue = order::rotation(&look.entries);
            let later = look.entries.tickets.iter().filter(|ticket| self.entry.waiter.ticket.precedes(ticket)).count();
            Some((queue.iter().position(|ticket| ticket.id == self.entry.id())? + 1, queue.len() + later))
        };
        if (self.say(message, place) || self.is_single_look()) && self.reporter.is_verbose() {
            self.explain(look);
        }
    }

    /// Returns whether this is news.
    fn say(&self, message: WaitMessage, place: impl FnOnce() -> Option<(usize, usize)>) -> bool {
        let is_news = !self.is_single_look() && self.reporter.waiting(self.spec.arrived, &message, place);
        self.reason.replace(message.text);
        self.has_said_so.set(true);
        is_news
    }

    /// A line for each GPU.
    pub(super) fn explain(&self, look: &Look) {
        let Some(verdict) = policy::verdict_for(&look.verdicts, &look.entries, self.entry.id()) else { return };
        let input = look.input();
        let explainer = Explainer { input: &input, names: &Names::new(self.signals) };
        let taken = match self.own_decision(look) {
            Some(Decision::Start { placements, .. }) => &placements[..],
            _ => &[],
        };
        for (gpu, bar) in look.bars.iter().enumerate() {
            self.reporter.say(&explainer.outcome(gpu, bar.as_deref(), verdict.reason(), taken));
        }
    }

    pub(super) fn give_up(&self) -> Error {
        let reason = self.reason.borrow();
        let reason = if reason.is_empty() { "there was no time to look" } else { &reason };
        let message = match self.is_single_look() {
            true => format!("cannot start now: {reason}"),
            false => format!(
                "gave up after {}: {reason}",
                format_duration(self.deadline.min(Moment::now()) - self.spec.arrived)
            ),
        };
        Error::new(ErrorKind::GaveUp, message).hint("`gpurun status` shows who has the GPUs and who waits")
    }
}
