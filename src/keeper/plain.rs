//! The keeper of a job that holds no memory. It never touches CUDA.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::description::JobDescription;
use super::follow::Follower;
use super::job_processes::JobProcesses;
use super::protocol::TITLE;
use crate::error::Result;
use crate::gpu::nvidia::nvml::Driver;
use crate::gpu::reader::Reader;
use crate::grant::{Id, Uuid};
use crate::ledger::Ledger;
use crate::ledger::format::ClaimRecord;
use crate::sys::channel::{Channel, Reply, encode};
use crate::sys::helper::{self, Helper};
use crate::sys::process::Identity;
use crate::sys::signals::Signals;
use crate::sys::startup::set_title;
use crate::units::Moment;

/// A job starts without a keeper that takes longer than this to answer.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Job {
    claim: Id,
    command: Identity,
    gpus: Vec<Uuid>,
}

/// The main process's end. Dropping it ends the keeper, unless that has taken over.
pub struct PlainKeeper(Helper);

impl PlainKeeper {
    /// `None` where a keeper cannot be had, or would not be invisible and can be done without.
    pub fn start(is_needed: bool) -> Option<Self> {
        (is_needed || helper::orphans_are_reaped())
            .then(|| Helper::start_orphan(TITLE, |channel| serve(channel, None)).ok())?
            .map(Self)
    }

    /// A launch's own reader has NVML open already, and saves two forks.
    pub fn from_reader(reader: Reader) -> Option<Self> {
        reader.hand_over().map(Self)
    }

    pub fn has_ended(&self) -> bool {
        self.0.has_ended()
    }

    /// Tells it which job to stay with. `confirm` must follow before the exec.
    pub fn assign(&self, claim: Id, record: &ClaimRecord) {
        let gpus = record.gpus.iter().map(|share| share.uuid.clone()).collect();
        record.holder.map(|command| Job { claim, command, gpus }).inspect(|job| self.0.channel.send(job));
    }

    /// Waits until it vouches for the claim, since the command may end at once.
    pub fn confirm(mut self, description: &JobDescription, signals: &Signals) -> Result<()> {
        self.0.channel.send(description);
        if let Reply::Got(()) = self.0.channel.receive(signals, Moment::after(PATIENCE))? {
            self.0.let_go();
        }
        Ok(())
    }
}

/// For `Reader::start_for`.
pub fn succeed_reader(channel: Channel, driver: &Driver) -> ! {
    set_title(TITLE);
    serve(channel, Some(driver))
}

fn serve(mut channel: Channel, driver: Option<&Driver>) -> ! {
    let ledger = Ledger::path();
    let _ = std::env::set_current_dir("/");
    if driver.is_none() {
        rehearse(&ledger);
    }
    if let Reply::Got(Job { claim, command, gpus }) = channel.listen(Moment::NEVER)
        && let Some(locks) = Ledger::open(&ledger).ok().and_then(|ledger| ledger.keeper_locks(claim))
    {
        let follower = Follower::vouch(claim, command, gpus, locks, driver);
        channel.send(&());
        helper::report_signals();
        if let Reply::Got(description) = channel.listen(Moment::NEVER) {
            follower.run(description);
        }
        // Shutting NVML down takes the driver's lock, which the next job's launch needs first.
        std::thread::sleep(Duration::from_millis(5));
    }
    helper::exit()
}

/// A forked process faults all its code in anew. This does that before a job is waiting for it.
fn rehearse(ledger: &Path) {
    let job = Job { claim: Id::default(), command: Identity::of(std::process::id()), gpus: vec![Uuid::unknown(0)] };
    let _ = serde_json::from_slice::<Job>(&encode(&job));
    let _ = Ledger::open(ledger).map(|ledger| ledger.keeper_locks(job.claim));
    JobProcesses::new(job.claim, job.command).find_one();
}
