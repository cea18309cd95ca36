//! Publishes when a claim's GPUs last had load, and counts the time for which each has sat without.

use std::time::Duration;

use crate::debug::Logged;
use crate::gpu::nvidia::nvml::Unit;
use crate::grant::Uuid;
use crate::ledger::keeper_locks::KeeperLocks;
use crate::units::Moment;

/// The first samples come sooner, so that a short claim has some.
const FIRST_SAMPLE: Duration = Duration::from_secs(1);
const SAMPLE_EVERY: Duration = Duration::from_secs(5);
/// A sample that is later than this says nothing of the rest of the time since the last.
const REACH: Duration = Duration::from_secs(15);

pub struct LoadWatch {
    locks: KeeperLocks,
    gpus: Vec<Uuid>,
    began: Moment,
    last: Moment,
}

impl LoadWatch {
    pub fn begin(locks: KeeperLocks, gpus: Vec<Uuid>) -> Self {
        locks.set_last_load(Moment::now());
        Self { locks, gpus, began: Moment::now(), last: Moment::now() }
    }

    fn next(&self) -> Moment {
        self.last + (self.last - self.began).clamp(FIRST_SAMPLE, SAMPLE_EVERY)
    }

    /// `sample` gives the GPUs that have no load, unless it is left out.
    pub fn sample_if_due(&mut self, sample: impl FnOnce() -> Option<Vec<Uuid>>) {
        let now = Moment::now();
        if let Some(idle) = (now >= self.next()).then(sample).flatten() {
            let span = (now - std::mem::replace(&mut self.last, now)).min(REACH);
            self.gpus.iter().for_each(|gpu| self.locks.note_idle(gpu, idle.contains(gpu).then_some(span)));
            if idle.len() < self.gpus.len() {
                self.locks.set_last_load(Moment::now());
            }
        }
    }

    /// Leaves the samples to a thread, since the driver may hang. `sample` is told when the last was taken.
    pub fn go_on_alone(mut self, mut sample: impl FnMut(Moment) -> Option<Vec<Uuid>> + Send + 'static) {
        let serve = move || {
            loop {
                std::thread::sleep((self.next() - Moment::now()).max(FIRST_SAMPLE));
                let last = self.last;
                self.sample_if_due(|| sample(last));
            }
        };
        std::thread::Builder::new().spawn(serve).logged();
    }
}

/// Where the driver does not say, nobody is made out to be idle.
pub fn without_load<'a>(units: impl IntoIterator<Item = &'a Unit>) -> Vec<Uuid> {
    units.into_iter().filter(|unit| unit.load() == Some(0)).map(|unit| unit.uuid.clone()).collect()
}
