//! Asks the policy, and remembers what it must be told about earlier looks.

use std::collections::HashMap;
use std::time::Duration;

use super::look::Look;
use super::schedule::affordable;
use crate::error::Result;
use crate::grant::Uuid;
use crate::ledger::Waiter;
use crate::policy::{self, Decision, Extent, Plan, Viewpoint};
use crate::request::WaitOptions;
use crate::timing::{CLOSURE_LINGER, SHORT_TICK};
use crate::units::Moment;

/// Judging this many waiters takes about a millisecond, which any look can afford.
const FEW: usize = 24;

pub struct Decider {
    stable_for: Duration,
    /// Since when each GPU has qualified without a break.
    qualified: HashMap<Uuid, Moment>,
    closure_linger: Duration,
    /// The GPUs that we last had cause to close, and when.
    closed: (Vec<Uuid>, Moment),
    /// When a watcher may next judge the whole queue.
    next_whole_plan: Option<Moment>,
}

impl Decider {
    pub fn new(options: &WaitOptions) -> Self {
        Self {
            stable_for: options.stable_for,
            qualified: HashMap::new(),
            closure_linger: options.interval.map_or(CLOSURE_LINGER, |interval| interval + CLOSURE_LINGER / 2),
            closed: (Vec::new(), Moment(0)),
            next_whole_plan: None,
        }
    }

    /// A watcher judges those behind it too: a few at every look, and everyone as often as it can
    /// afford. In a queue that moves fast it has started before that is due.
    pub fn extent(&mut self, is_watcher: bool) -> Extent {
        self.next_whole_plan = is_watcher.then(|| self.next_whole_plan.unwrap_or(Moment::after(SHORT_TICK)));
        match self.next_whole_plan {
            None => Extent::Beyond(0),
            Some(due) if due.has_passed() => Extent::Everyone,
            Some(_) => Extent::Beyond(FEW),
        }
    }

    /// As of the last look.
    pub fn is_watcher(&self) -> bool {
        self.next_whole_plan.is_some()
    }

    /// Fills in the look's plan.
    pub fn decide(&mut self, look: &mut Look, us: &Waiter, extent: Extent) -> Result<()> {
        let is_settled = |gpu: &Uuid| self.is_settled(gpu, look.taken);
        let (input, viewpoint) = (look.input(), Viewpoint { us, is_settled: &is_settled });
        let plan = policy::plan(input, Some(viewpoint), extent)?;
        if extent == Extent::Everyone {
            self.next_whole_plan = Some(Moment::after(affordable(SHORT_TICK, Moment::now() - input.now)));
        }
        self.adopt(look, plan);
        Ok(())
    }

    /// Brings our own verdict up to date with the look's newer claims and snapshot.
    pub fn recheck(&mut self, look: &mut Look, us: &Waiter) {
        let earlier = std::mem::take(&mut look.plan);
        let is_settled = |gpu: &Uuid| self.is_settled(gpu, look.taken);
        let plan = policy::recheck(look.input(), Viewpoint { us, is_settled: &is_settled }, earlier);
        self.adopt(look, plan);
    }

    fn is_settled(&self, gpu: &Uuid, now: Moment) -> bool {
        self.stable_for.is_zero() || self.qualified.get(gpu).is_some_and(|&since| now >= since + self.stable_for)
    }

    fn adopt(&mut self, look: &mut Look, plan: Plan) {
        look.plan = plan;
        let qualifying = look.own_verdict().map(|verdict| look.uuids(verdict.qualifying.iter().copied()));
        let since = |gpu: &Uuid| self.qualified.get(gpu).copied().unwrap_or(look.taken);
        self.qualified = qualifying.iter().flatten().map(|gpu| (gpu.clone(), since(gpu))).collect();
    }

    /// The GPUs that our record should show as closed to later requests.
    pub fn closures(&mut self, look: &Look) -> Vec<Uuid> {
        match look.own_decision() {
            Some(Decision::Wait { closes, .. }) if !closes.is_empty() => {
                self.closed = (look.uuids(closes.iter().copied()), Moment::now())
            }
            Some(Decision::Wait { reason, .. }) if reason.restraint.is_some() => self.closed.0.clear(),
            _ if (self.closed.1 + self.closure_linger).has_passed() => self.closed.0.clear(),
            _ => {}
        }
        self.closed.0.clone()
    }

    /// When time alone calls for another look: a GPU will have settled, or the rest of the queue is to be judged.
    pub fn next_due(&self, look: &Look) -> Moment {
        let settled = self.qualified.values().map(|&since| since + self.stable_for).filter(|&end| end > look.taken);
        settled.chain(self.next_whole_plan.filter(|_| !look.plan.is_complete)).min().unwrap_or(Moment::NEVER)
    }

    /// Time in which we did not watch a GPU does not count towards `--stable-for`.
    pub fn stop_watching(&mut self) {
        self.qualified.clear();
    }
}
