//! Carries on while NVML hangs.
//!
//! A call into the driver cannot be interrupted, and handing each to another thread would slow every allocation down.
//! So the thread that attends to a GPU makes its own calls, and lays down all that it has for their duration. If one
//! does not return, a new thread picks that up and goes on without readings until it does.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use super::awaited_job::GpuReading;
use super::driver;
use crate::debug::Logged;
use crate::grant::Uuid;
use crate::sys::mutex::locked;
use crate::units::{Mib, Moment};

/// A call that takes longer than this hangs. The guard's library waits for five times as long.
const PATIENCE: Duration = Duration::from_secs(1);
/// After this much more, no memory is held for a job whose arrival only the driver could show.
const LONG: Duration = Duration::from_secs(5);

/// A reading that has yet to be made.
#[derive(Clone, Copy)]
pub struct Probe {
    pub gpu: &'static Uuid,
    /// When the last was called for, if this one is routine and may be left out.
    pub follows: Option<Moment>,
    /// What the keeper has on the GPU.
    pub own: Mib,
    /// Else only what is free is read, which is quicker.
    pub lists_processes: bool,
}

impl Probe {
    pub fn read(self) -> Option<GpuReading> {
        let driver = self.follows.map_or_else(|| driver::needed().logged(), driver::for_routine)?;
        let unit = driver.unit(self.gpu)?;
        Some(match self.lists_processes {
            true => GpuReading::of(unit, driver.pids_are_ours, self.own),
            false => GpuReading { free: unit.memory().unwrap_or_default().free, ..GpuReading::default() },
        })
    }
}

/// Looks after one GPU, and calls NVML only through `Silence`.
pub trait Attendant: Send + 'static {
    /// Waits for the next piece of work, and returns the reading that it needs, if any.
    fn await_work(&mut self) -> Option<Probe>;
    /// There is no reading where none was needed, it was left out, or the driver is silent.
    fn work(&mut self, reading: Option<GpuReading>);
    fn has_finished(&self) -> bool;
}

/// Where an attendant lies during a reading, and when that began.
type Desk<A> = Mutex<Option<(A, Moment)>>;

/// Since when one of an attendant's calls is known to hang. No other is made meanwhile.
#[derive(Clone, Default)]
pub struct Silence(Arc<Mutex<Option<Moment>>>);

impl Silence {
    pub fn lasts(&self) -> bool {
        locked(&self.0).is_some()
    }

    pub fn is_long(&self) -> bool {
        locked(&self.0).is_some_and(|since| (since + LONG).has_passed())
    }

    /// Returns when `attendant` has finished.
    pub fn attend<A: Attendant>(&self, attendant: A) {
        let desk = Arc::new(Desk::new(None));
        let start = |mut attendant: A, is_relief: bool| {
            let (silence, desk) = (self.clone(), Arc::clone(&desk));
            std::thread::spawn(move || {
                if is_relief {
                    attendant.work(None);
                }
                silence.serve(attendant, &desk)
            })
        };
        let mut thread = start(attendant, false);
        while !thread.is_finished() {
            std::thread::sleep(PATIENCE / 2);
            let mut desk = locked(&desk);
            if let Some((attendant, _)) = desk.take_if(|(_, began)| (*began + PATIENCE).has_passed()) {
                *locked(&self.0) = Some(Moment::now());
                drop(desk);
                log::debug!("NVML does not answer, so the keeper goes on without it");
                thread = start(attendant, true);
            }
        }
    }

    fn serve<A: Attendant>(&self, mut attendant: A, desk: &Desk<A>) {
        while !attendant.has_finished() {
            let Some(probe) = attendant.await_work().filter(|_| !self.lasts()) else {
                attendant.work(None);
                continue;
            };
            *locked(desk) = Some((attendant, Moment::now()));
            let reading = probe.read();
            let Some((ours, _)) = locked(desk).take() else {
                log::debug!("NVML answers again");
                return *locked(&self.0) = None;
            };
            attendant = ours;
            attendant.work(reading);
        }
    }

    /// For a rare call in the middle of a piece of work, which can afford a thread.
    pub fn ask<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + Copy + 'static) -> Option<T> {
        if self.lasts() {
            return None;
        }
        let (silence, (sender, answers)) = (self.clone(), mpsc::channel());
        let answer = move || {
            let answer = call();
            let mut since = locked(&silence.0);
            if sender.send(answer).is_err() {
                *since = None;
            }
        };
        if std::thread::Builder::new().spawn(answer).logged().is_none() {
            return Some(call());
        }
        answers.recv_timeout(PATIENCE).ok().or_else(|| {
            // Under the lock, the answer has either come, or will find that nobody waits for it.
            let mut since = locked(&self.0);
            let last_chance = answers.try_recv().ok();
            drop(answers);
            *since = last_chance.is_none().then(Moment::now);
            last_chance
        })
    }
}
