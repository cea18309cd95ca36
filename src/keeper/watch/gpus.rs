//! The job's GPUs, as a thread reads them. The driver may hang, and the keeper's timers and records must not.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use super::load::{LoadWatch, without_load};
use crate::debug::Logged;
use crate::gpu::Process;
use crate::grant::Uuid;
use crate::keeper::driver;
use crate::ledger::keeper_locks::KeeperLocks;
use crate::sys::process::processor_time;
use crate::units::Moment;

/// The processes on each GPU.
type Lists = Vec<Vec<Process>>;

pub struct Question {
    pub with_load: bool,
    /// Else the reading is left out where it would be in the way of a reset.
    pub is_needed: bool,
}

pub struct Gpus {
    uuids: Vec<Uuid>,
    locks: KeeperLocks,
    /// It is started with the first question, which a short job spares us.
    thread: Option<(Sender<Question>, Receiver<Option<Lists>>)>,
    is_overdue: bool,
    /// The processor's time that the thread has had, in nanoseconds.
    spent: Arc<AtomicU64>,
}

impl Gpus {
    pub fn new(uuids: Vec<Uuid>, locks: KeeperLocks) -> Self {
        Self { uuids, locks, thread: None, is_overdue: false, spent: Arc::default() }
    }

    pub fn are_none(&self) -> bool {
        self.uuids.is_empty()
    }

    pub fn spent(&self) -> Duration {
        Duration::from_nanos(self.spent.load(Relaxed))
    }

    /// `None` if it is left out, or the driver does not answer. A list is empty where it does not say.
    pub fn list(&mut self, question: Question, patience: Duration) -> Option<Lists> {
        if self.thread.is_none() {
            self.thread = self.start();
        }
        let (questions, answers) = self.thread.as_ref()?;
        // A late answer serves only where the next reading is left out. NVML's start alone can make one late.
        let late = if self.is_overdue { answers.try_recv().ok()? } else { None };
        questions.send(question).logged()?;
        let lists = answers.recv_timeout(patience).logged();
        self.is_overdue = lists.is_none();
        lists?.or(late)
    }

    fn start(&self) -> Option<(Sender<Question>, Receiver<Option<Lists>>)> {
        let ((ask, questions), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        let (uuids, spent, mut last) = (self.uuids.clone(), Arc::clone(&self.spent), Moment(0));
        let mut load = LoadWatch::begin(self.locks.clone(), uuids.clone());
        let serve = move || {
            for Question { with_load, is_needed } in questions {
                let driver = if is_needed { driver::needed().logged() } else { driver::for_routine(last) };
                let units = || driver.iter().flat_map(|driver| uuids.iter().filter_map(|gpu| driver.unit(gpu)));
                let listing = units().filter(|_| driver.as_ref().is_some_and(|driver| driver.pids_are_ours));
                let lists =
                    (is_needed || driver.is_some()).then(|| listing.filter_map(|unit| unit.processes()).collect());
                answer.send(lists).logged();
                if with_load && driver.is_some() {
                    load.sample_if_due(|| Some(without_load(units())));
                }
                last = Moment::now();
                spent.store(processor_time().as_nanos() as u64, Relaxed);
            }
        };
        std::thread::Builder::new().spawn(serve).logged().map(|_| (ask, answers))
    }
}
