//! `--max-time`. It has a thread of its own, so that a slow driver does not put it off.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

use crate::grant::Id;
use crate::sys::family::{Family, GRACE};
use crate::sys::process::Identity;
use crate::sys::signals::first_ready;
use crate::units::Moment;

pub struct TimeLimit {
    /// Set by whichever comes first, the limit or the job's end.
    is_settled: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl TimeLimit {
    pub fn start(stops_at: Moment, command: Identity, claim: Id) -> Option<Self> {
        let is_settled = Arc::new(AtomicBool::new(false));
        let shared = Arc::clone(&is_settled);
        let enforce = move || {
            first_ready(&[], stops_at);
            if !shared.swap(true, SeqCst) {
                Family::terminate([command], &[claim]).finish(Moment::after(GRACE));
            }
        };
        Some(Self { is_settled, thread: std::thread::Builder::new().spawn(enforce).ok()? })
    }

    /// Lifts the limit of a job that has ended. If it has struck already, it is returned.
    pub fn lift(self) -> Option<Self> {
        self.is_settled.swap(true, SeqCst).then_some(self)
    }

    /// For a limit that has struck: waits until the last of the job's processes has gone.
    pub fn finish(self) {
        let _ = self.thread.join();
    }
}
