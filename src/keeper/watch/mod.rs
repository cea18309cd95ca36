//! Keeps a claim alive for as long as its job needs it, which may be longer than the command runs.

pub mod gauge;
mod gpus;
mod host;
mod life;
pub mod load;
mod scribe;
mod stop;

use std::collections::HashMap;
use std::process::ExitStatus;
use std::time::Duration;

use itertools::Itertools;

use self::gauge::gauge;
use self::gpus::{Gpus, Question};
use self::life::Life;
pub use self::life::Parent;
pub use self::scribe::{RECORD, record_for_another};
pub use self::stop::cancel_steps;
use super::driver;
use super::job_processes::JobProcesses;
use super::pausing::shared::shared;
use super::protocol::{JobDescription, KeeperReply};
use crate::gpu::Process;
use crate::grant::{Id, Uuid};
use crate::job::recorder::RecorderSocket;
use crate::ledger::keeper_locks::KeeperLocks;
use crate::sys::channel::Channel;
use crate::sys::exit::{ExitWatch, as_in_shell, was_told_to_end};
use crate::sys::process::{self, Identity, processor_time};
use crate::units::Moment;

/// How long a claim waits for the processes that a command left behind to reach the GPU.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// The GPUs' processes are read at a tenth of the job's age, within these limits.
const QUICKEST: Duration = Duration::from_millis(50);
const SLOWEST: Duration = Duration::from_millis(500);
/// While the command runs, the pause may grow to this many times the cost of the last reading.
const PAUSE_PER_COST: u32 = 2000;
/// Its limit until the job has reached its GPUs, and after that, when a reading is only for the peak.
const LONGEST_PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3));
/// A process that is told to end this soon after the command is one that the command has cleaned up.
const CLEAN_UP: Duration = Duration::from_secs(5);

pub struct Watch {
    job: JobProcesses,
    exit: ExitWatch,
    gpus: Gpus,
    pub locks: KeeperLocks,
    /// The job's processes that were last seen on its GPUs.
    on_gpus: Vec<u32>,
    /// Of a command that has failed, until that has been told.
    failure: Option<ExitStatus>,
    /// Of a process that the command left behind, and that failed.
    left_status: Option<i32>,
    /// Until then, such a process has not failed if it was told to end.
    clean_up: Moment,
}

impl Watch {
    /// From here on the claim lasts as long as we say. Call before the command begins.
    pub fn vouch(claim: Id, command: Identity, gpus: Vec<Uuid>, locks: KeeperLocks) -> Self {
        locks.set_undecided(true);
        locks.vouch();
        Self {
            job: JobProcesses::new(claim, command),
            exit: ExitWatch::of(command),
            gpus: Gpus::new(gpus, locks.clone()),
            locks,
            on_gpus: Vec::new(),
            failure: None,
            left_status: None,
            clean_up: Moment(0),
        }
    }

    /// Returns when the claim has ended, and the job is recorded or left to be.
    pub fn run(
        mut self,
        description: JobDescription,
        holds_memory: bool,
        socket: RecorderSocket,
        parent: Option<Parent<'_>>,
        launch: &Channel,
    ) {
        gauge().floor_may_grow = description.spec.protection.may_grow;
        let has_mps = description.job.mps;
        let Some(mut life) = Life::begin(description, self.job.command, self.locks.clone(), socket, parent) else {
            return;
        };
        if life.is_parent() {
            launch.send(&KeeperReply::Begun);
        }
        self.locks.keep_filed();
        life.announce();
        host::measure(self.job.command.pid, self.locks.clone());
        let (has_reached_gpu, status) = self.await_command(&mut life);
        self.failure = status.filter(|status| !status.success());
        self.clean_up = Moment::after(CLEAN_UP);
        if !self.gpus.are_none() && (has_reached_gpu || self.await_arrival(&mut life)) {
            self.await_departure(&mut life);
        }
        life.end(status, self.left_status, holds_memory);
        if has_mps {
            crate::mps::revive();
        }
        if !holds_memory {
            // Shutting NVML down takes the driver's lock, which the next job's launch needs first.
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Returns whether the job has reached the GPU meanwhile, and the command's status if that is known.
    fn await_command(&mut self, life: &mut Life<'_>) -> (bool, Option<ExitStatus>) {
        let (mut has_reached_gpu, mut slowest, mut spent) = (false, SLOWEST, Duration::ZERO);
        while !life.wait(&self.exit, if self.gpus.are_none() { Moment::NEVER } else { self.next_reading(slowest) }) {
            life.reaped.retain(|&(pid, _)| pid == self.job.command.pid);
            has_reached_gpu |= !self.read_gpus(true).is_empty();
            life.note_processes(&self.on_gpus);
            let earlier = std::mem::replace(&mut spent, processor_time() + self.gpus.spent());
            let longest = if has_reached_gpu { LONGEST_PAUSE.1 } else { LONGEST_PAUSE.0 };
            slowest = (spent.saturating_sub(earlier) * PAUSE_PER_COST).clamp(SLOWEST, longest);
        }
        let position = life.reaped.iter().position(|&(pid, _)| pid == self.job.command.pid);
        let status = position.and_then(|position| life.reaped.drain(..=position).next_back());
        (has_reached_gpu, status.map(|(_, status)| status).or_else(|| self.exit.status()))
    }

    /// Waits for the processes that the command left behind. `false` if they end, or never reach the GPU.
    fn await_arrival(&mut self, life: &mut Life<'_>) -> bool {
        let latest = Moment::after(LONGEST_WAIT);
        while let Some(process) = self.job.find_one().map(ExitWatch::of) {
            self.locks.set_awaits_processes(true);
            self.locks.set_undecided(false);
            loop {
                if !self.read_gpus(false).is_empty() {
                    self.locks.set_awaits_processes(false);
                    // Nothing that is being cleaned up takes a GPU first.
                    self.clean_up = Moment(0);
                    return true;
                } else if latest.has_passed() {
                    return false;
                } else if life.wait(&process, self.next_reading(SLOWEST).min(latest)) {
                    break;
                }
                self.tell_failure(life);
            }
        }
        // The work that the command left may have failed before it got that far, and may be in the middle of its exit.
        if life.is_parent() {
            let is_exiting = |&pid: &u32| {
                process::environment(pid).is_none_or(|it| it.is_empty()) && !process::has_helpers_name(pid)
            };
            let patience = Moment::after(SLOWEST);
            process::our_children()
                .into_iter()
                .filter(is_exiting)
                .for_each(|pid| _ = Identity::of(pid).wait_for_exit(patience));
            life.reap();
            self.note_failures(life.reaped.drain(..).map(|(_, status)| status));
        }
        false
    }

    fn await_departure(&mut self, life: &mut Life<'_>) {
        let mut left: HashMap<u32, ExitWatch> = HashMap::new();
        // One may have ended with the command, before it could be seen to be left.
        let early = life.reaped.iter().filter(|(pid, _)| self.on_gpus.contains(pid)).map(|&(_, status)| status);
        self.note_failures(early.collect_vec().into_iter());
        loop {
            let listed = self.read_gpus(false);
            life.note_processes(&listed);
            listed.iter().for_each(|&pid| _ = left.entry(pid).or_insert_with(|| ExitWatch::of(Identity::of(pid))));
            let Some(first) = listed.first().map(|pid| &left[pid]) else { break };
            self.locks.set_undecided(false);
            // A process may also leave the GPU and live on, and the driver may list one that has ended.
            match life.wait(first, Moment::after(SLOWEST)) {
                true => std::thread::sleep(Duration::from_millis(1)),
                false => self.tell_failure(life),
            }
            self.note_departures(&mut left, life);
        }
        // A process leaves the GPU a moment before its exit is complete.
        let patience = Moment::after(SLOWEST);
        left.values().all(|process| process.wait(patience));
        self.note_departures(&mut left, life);
    }

    fn tell_failure(&mut self, life: &mut Life<'_>) {
        self.failure.take().into_iter().for_each(|status| life.fail_early(status));
    }

    fn note_departures(&mut self, left: &mut HashMap<u32, ExitWatch>, life: &mut Life<'_>) {
        let ended: Vec<(u32, ExitWatch)> = left.extract_if(|_, process| process.wait(Moment(0))).collect();
        life.reap();
        let reaped = |pid: u32| life.reaped.iter().find(|(child, _)| *child == pid).map(|&(_, status)| status);
        self.note_failures(ended.iter().filter_map(|(pid, process)| reaped(*pid).or_else(|| process.status())));
        life.reaped.retain(|(pid, _)| left.contains_key(pid));
    }

    fn note_failures(&mut self, statuses: impl Iterator<Item = ExitStatus>) {
        let has_failed = |&status: &i32| status != 0 && (self.clean_up.has_passed() || !was_told_to_end(status));
        self.left_status = self.left_status.or(statuses.map(as_in_shell).find(has_failed));
    }

    fn next_reading(&self, slowest: Duration) -> Moment {
        Moment::after(((Moment::now() - self.job.began) / 10).clamp(QUICKEST, slowest))
    }

    /// The job's processes on its GPUs. Without a reading, they are those that were last there and still live.
    fn read_gpus(&mut self, has_command: bool) -> Vec<u32> {
        // Once the command has ended and left nothing on the GPUs, the next job may be waiting for the driver.
        let with_load = has_command || self.on_gpus.iter().any(|&pid| pid != self.job.command.pid);
        // A young job's arrival must be seen, and no claim ends without a reading.
        let is_needed = Moment::now() < self.job.began + driver::PERIOD
            || !(has_command || self.on_gpus.iter().any(|&pid| Identity::of(pid).is_alive()));
        let Some(lists) =
            self.gpus.list(Question { with_load, is_needed }, if has_command { SLOWEST / 2 } else { SLOWEST })
        else {
            self.on_gpus.retain(|&pid| Identity::of(pid).is_alive());
            return self.on_gpus.clone();
        };
        self.on_gpus = self.job.among(lists.iter().flatten().map(|process| process.pid).collect(), has_command);
        // The driver does not list a process that is paused.
        let paused = Some(shared()).filter(|it| !it.is_on_card()).map(|it| it.processes()).unwrap_or_default();
        self.on_gpus = self.on_gpus.iter().copied().chain(paused.iter().map(|it| it.pid)).unique().collect();
        let used = |list: &Vec<Process>| {
            let own = list.iter().filter(|process| self.on_gpus.contains(&process.pid));
            own.filter_map(|process| process.used).reduce(|sum, used| sum + used)
        };
        if let Some(most) = lists.iter().filter_map(used).max() {
            gauge().note_polled(most, &self.locks);
        }
        self.on_gpus.clone()
    }
}
