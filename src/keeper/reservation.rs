//! One GPU of `gpurun hold`. Its keeper lends the memory to its owner's jobs, and takes it back after them.
//!
//! While nobody borrows, it has a context, without which `nvidia-smi` would not list it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::awaited_job::AwaitedJob;
use super::cuda::{Failure, WarmKernel};
use super::held_gpu::HeldGpu;
use super::watch::load::{LoadWatch, without_load};
use crate::debug::Logged;
use crate::grant::Id;
use crate::ledger::format::ClaimKind;
use crate::ledger::{Claim, Ledger};
use crate::request::HoldMode;
use crate::sys::user::our_uid;
use crate::units::{Mib, Moment};

const WARM_EVERY: Duration = Duration::from_millis(500);
/// The context returns this long after a job, so that jobs in a row do not wait for it to go.
const RESPITE: Duration = Duration::from_secs(1);
/// The longest between readings of the ledger.
const REREAD: Duration = Duration::from_millis(200);

pub struct Reservation {
    gpu: HeldGpu,
    claim: Id,
    keep_warm: bool,
    has_context: bool,
    kernel: Option<WarmKernel>,
    next_warm: Moment,
    /// Jobs from `pick`, whose claims may expire while they still work.
    picks: Vec<Id>,
}

impl Reservation {
    pub fn new(gpu: HeldGpu, claim: Id, keep_warm: bool) -> Self {
        gpu.memory.locks.keep_filed();
        Self { gpu, claim, keep_warm, has_context: false, kernel: None, next_warm: Moment(0), picks: Vec::new() }
    }

    pub fn run(mut self, ledger: &Ledger) -> ! {
        let (mut stamp, mut next_reading, mut alert_until, mut next_context) =
            (None, Moment(0), Moment(0), Moment::after(RESPITE));
        let (is_warming, mut ledger) = (self.watch_load(), ledger.clone());
        loop {
            is_warming.store(self.kernel.is_some(), Relaxed);
            // The GPU is read before the ledger, so the claim of any listed process is known.
            let now = self.gpu.read();
            if now.pids != self.gpu.last.pids {
                // A job's claim ends shortly after it leaves the GPU.
                alert_until = Moment::after(REREAD);
            }
            if std::mem::replace(&mut stamp, ledger.stamp()) != stamp
                || next_reading.has_passed()
                || !alert_until.has_passed()
            {
                // A folder that was deleted has no more changes to show.
                ledger = Ledger::open(self.gpu.ledger).logged().unwrap_or(ledger);
                ledger.claims().logged().inspect(|claims| self.receive(claims));
                next_reading = Moment::after(REREAD);
            }
            let pause = self.gpu.serve(now);
            if !self.gpu.jobs.is_empty() {
                self.destroy_context();
                next_context = Moment::after(RESPITE);
            } else if !self.has_context && next_context.has_passed() {
                self.create_context().logged();
                next_context = Moment::after(RESPITE);
            } else if let Some(kernel) = self.kernel.as_ref().filter(|_| self.next_warm.has_passed()) {
                self.gpu.memory.cuda.launch(kernel).logged();
                self.next_warm = Moment::after(WARM_EVERY);
            }
            std::thread::sleep(pause);
        }
    }

    /// In a thread of its own, since a job's memory must never wait for a reading. Load does not count while
    /// the flag that is returned says that our own kernel runs.
    fn watch_load(&self) -> Arc<AtomicBool> {
        let unit = self.gpu.memory.unit;
        let load = LoadWatch::begin(self.gpu.memory.locks.clone(), vec![unit.uuid.clone()]);
        let is_warming = Arc::new(AtomicBool::new(self.keep_warm));
        let shared = Arc::clone(&is_warming);
        load.go_on_alone(move |_| {
            Some(if shared.load(Relaxed) { vec![unit.uuid.clone()] } else { without_load([unit]) })
        });
        is_warming
    }

    /// Brings the awaited jobs in line with the claims that draw on us.
    fn receive(&mut self, claims: &[Claim]) {
        let gpu = &self.gpu.memory.unit.uuid;
        let borrowers = || {
            let ours =
                claims.iter().filter(|claim| claim.user == our_uid() && claim.record.kind != ClaimKind::Gathering);
            ours.filter_map(|claim| Some((claim, claim.share_of(gpu)?.0)))
                .filter(|(_, share)| share.parent == Some(self.claim))
        };
        let HeldGpu { jobs, last, memory, .. } = &mut self.gpu;
        jobs.retain(|job| {
            borrowers().any(|(claim, _)| claim.id == job.claim) || (job.is_present && self.picks.contains(&job.claim))
        });
        self.picks.retain(|&pick| jobs.iter().any(|job| job.claim == pick));
        for (claim, share) in borrowers() {
            let takes = if share.whole { memory.amount } else { share.mib };
            let (mode, is_pick) =
                (claim.record.hold.unwrap_or(HoldMode::UntilCuda), claim.record.kind == ClaimKind::Pick);
            if let Some(job) = jobs.iter_mut().find(|job| job.claim == claim.id) {
                // A repeated pick may have another size.
                job.takes = takes;
            } else {
                let mut job = AwaitedJob::new(claim.id, claim.pid, mode, takes, last);
                job.may_have_come_already();
                if is_pick {
                    self.picks.push(claim.id);
                }
                jobs.push(job);
            }
        }
    }

    pub fn create_context(&mut self) -> Result<(), Failure> {
        // We lock and then read the ledger; a job claims and then reads the lock. So either we see
        // its claim, or it sees the lock and waits for the context to go.
        self.gpu.memory.locks.set_context(true);
        self.gpu.claims().inspect(|claims| self.receive(claims));
        let memory = &self.gpu.memory;
        let free_before = memory.free();
        let entered = self.gpu.jobs.is_empty().then(|| memory.cuda.create_context(memory.device));
        self.has_context = matches!(entered, Some(Ok(())));
        memory.locks.set_context(self.has_context);
        if !self.has_context {
            return entered.and_then(Result::err).filter(|failure| !failure.is_contention()).map_or(Ok(()), Err);
        }
        let listed = memory.unit.processes().into_iter().flatten().find(|process| process.pid == std::process::id());
        self.gpu.context = listed
            .and_then(|us| us.used)
            .map_or_else(|| (free_before - memory.free()).min(Mib::GIB), |used| used - memory.held());
        self.kernel = self.keep_warm.then(|| self.gpu.memory.cuda.load_warm_kernel()).transpose()?;
        Ok(())
    }

    fn destroy_context(&mut self) {
        if std::mem::take(&mut self.has_context) {
            self.kernel = None;
            let memory = &self.gpu.memory;
            if memory.cuda.destroy_context(memory.device).is_err() {
                crate::sys::helper::exit();
            }
            self.gpu.context = Mib::ZERO;
            memory.locks.set_context(false);
        }
    }
}
