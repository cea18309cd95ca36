//! A waiter's way to the driver: a reader of its own at first, and a shared one once it is in the queue.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::context::Context;
use super::delay::{Attempt, Delay};
use crate::error::Result;
use crate::gpu::Snapshot;
use crate::gpu::nvidia::nvml::Extras;
use crate::gpu::reader::{Answer, Reader, Watch};
use crate::timing::SHARED_READER_PATIENCE;
use crate::units::Moment;

const SLOW_DRIVER: Duration = Duration::from_secs(2);

enum Sharing {
    NotYet,
    Under(String),
    /// The shared reader did not answer in time. It may be stopped.
    GivenUp,
}

pub struct DriverLink<'a> {
    cx: Context<'a>,
    reader: Option<Reader>,
    sharing: Sharing,
}

impl<'a> DriverLink<'a> {
    pub fn new(cx: Context<'a>, reader: Option<Reader>) -> Self {
        Self { cx, reader, sharing: Sharing::NotYet }
    }

    /// From now on, the shared reader of this name is used where it works.
    pub fn share(&mut self, name: String) {
        if !matches!(self.sharing, Sharing::GivenUp) {
            self.sharing = Sharing::Under(name);
        }
    }

    pub fn open(&mut self) -> Result<&mut Reader> {
        let reader = self.reader.take().or_else(|| self.shared()).map_or_else(Reader::start, Ok)?;
        Ok(self.reader.insert(reader))
    }

    /// Keeps the driver open through a sleep, by the shared reader if that can be had.
    pub fn keep_open(&mut self) -> Result<()> {
        if self.reader.as_ref().is_some_and(Reader::is_shared) {
            return Ok(());
        }
        let Some(mut shared) = self.shared() else { return Ok(()) };
        // Without persistence mode, a GPU that nobody has open shuts down and takes seconds to start.
        let patience = Moment::after(SHARED_READER_PATIENCE).min(self.cx.spec.deadline());
        match self.reader.as_ref().map_or(Ok(Answer::Got(())), |_| shared.ready(self.cx.signals, patience))? {
            Answer::Got(()) => self.reader = Some(shared),
            Answer::Late | Answer::Failed(_) => self.sharing = Sharing::GivenUp,
        }
        Ok(())
    }

    pub fn reader(&mut self) -> &mut Option<Reader> {
        &mut self.reader
    }

    pub fn close(&mut self) {
        self.reader = None;
    }

    /// After a failure, which NVML may get over only in a new process.
    pub fn restart(&mut self) {
        self.reader.take().into_iter().for_each(Reader::dismiss);
    }

    /// Until the next snapshot, the descriptor becomes readable when a GPU's free memory leaves its range.
    pub fn watch(&self, watches: Vec<Watch>) -> Option<BorrowedFd<'_>> {
        self.reader.as_ref().map(|reader| reader.watch(watches))
    }

    fn shared(&self) -> Option<Reader> {
        match &self.sharing {
            Sharing::Under(name) => Reader::shared(name),
            Sharing::NotYet | Sharing::GivenUp => None,
        }
    }

    /// Also returns the moment at which it was complete.
    pub fn snapshot(&mut self, extras: Extras) -> Attempt<(Snapshot, Moment)> {
        self.open()?.order(extras);
        self.collect(extras)
    }

    /// The snapshot that has been ordered. While the driver is slow we say so, and give no sign of life, so
    /// the queue moves on without us.
    pub fn collect(&mut self, extras: Extras) -> Attempt<(Snapshot, Moment)> {
        let (Context { signals, progress, .. }, patience) = (self.cx, self.cx.spec.patience());
        let mut reader = self.open()?;
        if reader.is_shared() {
            match reader.collect(signals, patience.min(Moment::after(SHARED_READER_PATIENCE)))? {
                Answer::Got(value) => return Ok(value),
                Answer::Late if patience.has_passed() => return Err(Delay::DriverSilent.into()),
                Answer::Late => self.sharing = Sharing::GivenUp,
                Answer::Failed(_) => {}
            }
            self.reader = None;
            reader = self.reader.insert(Reader::start()?);
            reader.order(extras);
        }
        loop {
            match reader.collect(signals, patience.min(Moment::after(SLOW_DRIVER)))? {
                Answer::Got(value) => return Ok(value),
                Answer::Failed(failure) => return Err(failure.into()),
                Answer::Late if patience.has_passed() => return Err(Delay::DriverSilent.into()),
                Answer::Late => progress.report_delay(&Delay::DriverSilent),
            }
        }
    }
}
