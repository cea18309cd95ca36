//! A keeper's watch over one GPU. Each has a thread, so that no release waits for another.
//!
//! A job is listed about 100 ms before it can allocate. Nothing here may block for that long while
//! memory is held for a job that has yet to come.

use std::path::Path;
use std::time::Duration;

use super::awaited_job::{AwaitedJob, GpuReading};
use super::held_memory::{CHUNK, ChunkSizes, HEADROOM, HeldMemory};
use super::silence::{Attendant, Probe, Silence};
use crate::ledger::{Claim, Ledger};
use crate::units::Mib;

/// While a job may arrive at any moment.
pub const ALERT: Duration = Duration::from_millis(4);
const CALM: Duration = Duration::from_millis(15);

pub struct HeldGpu {
    pub memory: HeldMemory,
    pub jobs: Vec<AwaitedJob>,
    pub last: GpuReading,
    /// Our context's share of the amount, while we have one.
    pub context: Mib,
    pub ledger: &'static Path,
    pids_are_ours: bool,
    has_made_room: bool,
}

impl HeldGpu {
    pub fn new(memory: HeldMemory, ledger: &'static Path, pids_are_ours: bool) -> Self {
        let mut gpu = Self {
            memory,
            jobs: Vec::new(),
            last: GpuReading::default(),
            context: Mib::ZERO,
            ledger,
            pids_are_ours,
            has_made_room: false,
        };
        gpu.last = gpu.read();
        gpu
    }

    pub fn read(&self) -> GpuReading {
        GpuReading::of(self.memory.unit, self.pids_are_ours, self.own())
    }

    fn own(&self) -> Mib {
        self.memory.held() + self.context
    }

    fn probe(&self) -> Probe {
        Probe { gpu: &self.memory.unit.uuid, follows: None, own: self.own(), lists_processes: true }
    }

    pub fn claims(&self) -> Option<Vec<Claim>> {
        read_claims(self.ledger)
    }

    /// Releases what is due, or takes back one chunk. Returns how long to sleep.
    pub fn serve(&mut self, now: GpuReading) -> Duration {
        for job in &mut self.jobs {
            job.observe(&now, || read_claims(self.ledger).unwrap_or_default());
        }
        let released: Mib = self.jobs.iter().filter(|job| job.is_served()).map(|job| job.takes).sum();
        let target = self.memory.amount - self.context - released;
        let is_awaited = self.jobs.iter().any(|job| !job.is_served());
        let is_crowded = now.free < Mib(HEADROOM.0 / 2);
        self.last = now;

        self.memory.shrink(target);
        // A neighbour has eaten the room in which the job must begin its context. That is made good
        // once only, or a greedy neighbour could draw out the whole hold.
        self.has_made_room &= is_awaited;
        if is_awaited && is_crowded && !self.has_made_room {
            self.memory.shrink(self.memory.held() - HEADROOM);
            self.has_made_room = true;
        }
        // What rounding to chunks released stays free: a starting job must not see its memory shrink.
        let may_grow = released == Mib::ZERO || target - self.memory.held() >= CHUNK;
        let missing = (target - self.memory.held()).min(self.last.free - HEADROOM);
        match may_grow && self.memory.grow_by(ChunkSizes::Even, missing).unwrap_or(false) {
            true => Duration::ZERO,
            false if is_awaited => ALERT,
            false => CALM,
        }
    }

    /// Nothing is held, or will be again.
    pub fn is_done(&self) -> bool {
        self.jobs.iter().all(|job| job.is_done() && self.memory.held() == Mib::ZERO)
    }

    /// For a job's own keeper.
    pub fn watch(self) {
        let silence = Silence::default();
        silence.attend(Watch { gpu: self, pause: Duration::ZERO, silence: silence.clone() });
    }
}

struct Watch {
    gpu: HeldGpu,
    pause: Duration,
    silence: Silence,
}

impl Attendant for Watch {
    fn await_work(&mut self) -> Option<Probe> {
        if !self.gpu.jobs.iter().all(AwaitedJob::is_done) {
            std::thread::sleep(self.pause);
        }
        Some(self.gpu.probe())
    }

    fn work(&mut self, reading: Option<GpuReading>) {
        // A reading without a list stands for a job that may have come.
        let reading = reading.or_else(|| self.silence.is_long().then(GpuReading::default));
        self.pause = reading.map_or(CALM, |now| self.gpu.serve(now));
    }

    fn has_finished(&self) -> bool {
        self.gpu.is_done()
    }
}

fn read_claims(ledger: &Path) -> Option<Vec<Claim>> {
    Ledger::open(ledger).and_then(|ledger| ledger.claims()).ok()
}
