//! Asks the policy, and remembers what it must be told about earlier looks.

use std::collections::HashMap;
use std::time::Duration;

use super::look::Look;
use crate::grant::Uuid;
use crate::policy::{self, Decision, PolicyInput};
use crate::request::WaitOptions;
use crate::timing::CLOSURE_LINGER;
use crate::units::Moment;

pub struct Decider {
    stable_for: Duration,
    /// Since when each GPU has qualified without a break.
    qualified: HashMap<Uuid, Moment>,
    closure_linger: Duration,
    /// The GPUs that we last had cause to close, and when.
    closed: (Vec<Uuid>, Moment),
}

impl Decider {
    pub fn new(options: &WaitOptions) -> Self {
        Self {
            stable_for: options.stable_for,
            qualified: HashMap::new(),
            closure_linger: options.interval.map_or(CLOSURE_LINGER, |interval| interval + CLOSURE_LINGER / 2),
            closed: (Vec::new(), Moment(0)),
        }
    }

    /// Fills in the look's verdicts.
    pub fn decide(&mut self, look: &mut Look) {
        let (span, now) = (self.stable_for, look.taken);
        let is_settled =
            |gpu: &Uuid| span.is_zero() || self.qualified.get(gpu).is_some_and(|&since| now >= since + span);
        look.verdicts = policy::plan(&PolicyInput { now: Moment::now(), ..look.input() }, Some((look.us, &is_settled)));
        let qualifying = look.own_verdict().map(|verdict| look.uuids(verdict.qualifying.iter().copied()));
        let since = |gpu: Uuid| (self.qualified.get(&gpu).copied().unwrap_or(now), gpu);
        self.qualified = qualifying.into_iter().flatten().map(since).map(|(since, gpu)| (gpu, since)).collect();
    }

    /// The GPUs that our record should show as closed to later requests.
    pub fn closures(&mut self, look: &Look) -> Vec<Uuid> {
        match look.own_decision() {
            Some(Decision::Wait { closes, .. }) if !closes.is_empty() => {
                self.closed = (look.uuids(closes.iter().copied()), Moment::now())
            }
            _ if (self.closed.1 + self.closure_linger).has_passed() => self.closed.0.clear(),
            _ => {}
        }
        self.closed.0.clone()
    }

    /// When the next GPU will have qualified for as long as `--stable-for` asks.
    pub fn next_settled(&self) -> Moment {
        let ends = self.qualified.values().map(|&since| since + self.stable_for);
        ends.filter(|end| !end.has_passed()).min().unwrap_or(Moment::NEVER)
    }

    /// Time in which we did not watch a GPU does not count towards `--stable-for`.
    pub fn stop_watching(&mut self) {
        self.qualified.clear();
    }
}
