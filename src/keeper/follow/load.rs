//! Publishes when a claim's GPUs last had load, so that `status` can tell for how long they have sat without.

use std::time::Duration;

use crate::gpu::nvidia::nvml::{Driver, Extras, Surroundings};
use crate::grant::Uuid;
use crate::ledger::keeper_locks::KeeperLocks;
use crate::units::Moment;

const SAMPLE_EVERY: Duration = Duration::from_secs(5);

pub struct LoadWatch {
    gpus: Vec<Uuid>,
    locks: KeeperLocks,
    driver: Option<Driver>,
    pub next: Moment,
}

impl LoadWatch {
    pub fn begin(gpus: Vec<Uuid>, locks: KeeperLocks) -> Self {
        locks.set_last_load(Moment::now());
        Self { gpus, locks, driver: None, next: Moment::after(SAMPLE_EVERY) }
    }

    /// `counts` is false while the load may be the keeper's own.
    pub fn sample_if_due(&mut self, counts: bool) {
        if self.next.has_passed() {
            self.next = Moment::after(SAMPLE_EVERY);
            if counts && self.has_load() {
                self.locks.set_last_load(Moment::now());
            }
        }
    }

    /// Where the driver does not say, as for a MIG slice, nobody is made out to be idle.
    fn has_load(&mut self) -> bool {
        if self.driver.is_none() {
            self.driver = Driver::open().ok();
            self.driver.iter_mut().for_each(|driver| driver.units.retain(|unit| self.gpus.contains(&unit.uuid)));
        }
        let snapshot = self
            .driver
            .as_mut()
            .map(|driver| driver.snapshot(Extras { load: true, links: false }, Surroundings::default()));
        snapshot.is_none_or(|snapshot| snapshot.gpus.iter().any(|gpu| gpu.load != Some(0)))
    }
}
