//! Keeps a claim alive for as long as its job needs it, which may be longer than the command runs.

use std::cell::OnceCell;
use std::time::Duration;

use nix::unistd::alarm;

use super::description::JobDescription;
use super::job_processes::JobProcesses;
use crate::gpu::nvidia::nvml::Driver;
use crate::grant::{Id, Uuid};
use crate::ledger::keeper_locks::KeeperLocks;
use crate::sys::process::Identity;
use crate::units::Moment;

/// How long a claim waits for the processes that a command left behind to reach the GPU.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// The GPUs' processes are read at a tenth of the job's age, within these limits.
const QUICKEST: Duration = Duration::from_millis(50);
const SLOWEST: Duration = Duration::from_millis(500);
/// A keeper that is stuck in the driver would keep the claim for ever, so it ends after this many seconds.
const STUCK_SECONDS: u32 = 20;

pub struct Follower<'a> {
    job: JobProcesses,
    gpus: Vec<Uuid>,
    locks: KeeperLocks,
    /// One that is open already. Else NVML is started when it is first needed, which a short job spares us.
    inherited: Option<&'a Driver>,
    opened: OnceCell<Option<Driver>>,
}

impl<'a> Follower<'a> {
    /// From here on the claim lasts as long as we say. Call before the command begins.
    pub fn vouch(
        claim: Id,
        command: Identity,
        gpus: Vec<Uuid>,
        locks: KeeperLocks,
        driver: Option<&'a Driver>,
    ) -> Self {
        locks.set_undecided(true);
        locks.vouch();
        Self { job: JobProcesses::new(claim, command), gpus, locks, inherited: driver, opened: OnceCell::new() }
    }

    /// Returns when the claim has ended.
    pub fn run(mut self, _description: JobDescription) {
        let command = self.job.command;
        let mut has_reached_gpu = false;
        while !command.wait_for_exit(if has_reached_gpu { Moment::NEVER } else { self.next_reading() }) {
            has_reached_gpu = !self.on_gpus(true).is_empty();
        }
        if has_reached_gpu || self.await_arrival() {
            while let Some(&pid) = self.on_gpus(false).first() {
                self.locks.set_undecided(false);
                // A process may also leave the GPU and live on, and the driver may list one that has ended.
                if Identity::of(pid).wait_for_exit(Moment::after(SLOWEST)) {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
        }
        self.locks.unlock_all();
    }

    /// Waits for the processes that the command left behind. `false` if they end, or never reach the GPU.
    fn await_arrival(&mut self) -> bool {
        let latest = Moment::after(LONGEST_WAIT);
        while let Some(process) = self.job.find_one() {
            self.locks.set_awaits_processes(true);
            self.locks.set_undecided(false);
            loop {
                if !self.on_gpus(false).is_empty() {
                    self.locks.set_awaits_processes(false);
                    return true;
                } else if latest.has_passed() {
                    return false;
                } else if process.wait_for_exit(self.next_reading().min(latest)) {
                    break;
                }
            }
        }
        false
    }

    fn next_reading(&self) -> Moment {
        Moment::after(((Moment::now() - self.job.began) / 10).clamp(QUICKEST, SLOWEST))
    }

    /// The job's processes on its GPUs. None, where the driver does not say.
    fn on_gpus(&mut self, has_command: bool) -> Vec<u32> {
        alarm::set(STUCK_SECONDS);
        let driver = self.inherited.or_else(|| self.opened.get_or_init(|| Driver::open().ok()).as_ref());
        let units = driver.iter().filter(|driver| driver.pids_are_ours).flat_map(|driver| &driver.units);
        let listed = units.filter(|unit| self.gpus.contains(&unit.uuid)).filter_map(|unit| unit.processes());
        let pids = listed.flatten().map(|process| process.pid).collect();
        alarm::cancel();
        self.job.among(pids, has_command)
    }
}
