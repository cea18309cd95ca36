//! Keeps the user told why we wait.

use super::Wait;
use super::look::Look;
use crate::error::{Error, Kind};
use crate::policy::{self, Decision, order};
use crate::units::{Moment, spell};
use crate::view::names::Names;
use crate::view::reason::{Story, Teller};

/// A cause of waiting that is not the policy's.
pub enum Setback {
    DriverSilent,
    /// Retried for a while, then final.
    Passing(Error),
    LedgerBlocked(Option<u32>),
    /// Another program took the memory before our keeper could.
    Outrun,
    Backlog(usize),
}

impl Wait<'_> {
    pub(super) fn tell(&self, setback: &Setback) {
        let names = Names::new(self.signals);
        let text = match setback {
            Setback::DriverSilent => "the NVIDIA driver does not answer".to_owned(),
            Setback::Passing(error) => format!("{}; trying again", error.message),
            Setback::LedgerBlocked(Some(pid)) => {
                format!("the ledger is locked by {}, which may be stopped", names.process(*pid))
            }
            Setback::LedgerBlocked(None) => "the ledger is locked by a process in another PID namespace".to_owned(),
            Setback::Outrun => "another program took the memory before it could be held".to_owned(),
            Setback::Backlog(ahead) => format!("behind {ahead} earlier requests of yours"),
        };
        self.say(Story::new(text, std::mem::discriminant(setback)), || None);
    }

    pub(super) fn tell_reason(&self, look: &Look) {
        let Some(verdict) = policy::verdict_for(&look.verdicts, &look.entries, self.seat.id()) else { return };
        let scene = look.scene();
        let story = Teller { scene: &scene, names: &Names::new(self.signals) }.story(verdict, self.seat.id());
        let place = || {
            let queue = order::rotation(&look.entries);
            let later = look.entries.tickets.iter().filter(|ticket| self.seat.waiter.ticket.precedes(ticket)).count();
            Some((queue.iter().position(|ticket| ticket.id == self.seat.id())? + 1, queue.len() + later))
        };
        if (self.say(story, place) || self.is_single_look()) && self.voice.is_verbose() {
            self.explain(look);
        }
    }

    /// Returns whether this is news.
    fn say(&self, story: Story, place: impl FnOnce() -> Option<(usize, usize)>) -> bool {
        let is_news = !self.is_single_look() && self.voice.waiting(self.wish.arrived, &story, place);
        self.reason.replace(story.text);
        self.has_said_so.set(true);
        is_news
    }

    /// A line for each GPU.
    pub(super) fn explain(&self, look: &Look) {
        let Some(verdict) = policy::verdict_for(&look.verdicts, &look.entries, self.seat.id()) else { return };
        let scene = look.scene();
        let teller = Teller { scene: &scene, names: &Names::new(self.signals) };
        let taken = match self.own_decision(look) {
            Some(Decision::Start { placements, .. }) => &placements[..],
            _ => &[],
        };
        for (gpu, bar) in look.bars.iter().enumerate() {
            self.voice.say(&teller.fate(gpu, bar.as_deref(), verdict.reason(), taken));
        }
    }

    pub(super) fn give_up(&self) -> Error {
        let reason = self.reason.borrow();
        let reason = if reason.is_empty() { "there was no time to look" } else { &reason };
        let message = match self.is_single_look() {
            true => format!("cannot start now: {reason}"),
            false => format!("gave up after {}: {reason}", spell(self.deadline.min(Moment::now()) - self.wish.arrived)),
        };
        Error::new(Kind::GaveUp, message).hint("`gpurun status` shows who has the GPUs and who waits")
    }
}
