//! Reads the ledger and the driver.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::bounds::{self, Bounds};
use super::context::Context;
use super::delay::{Attempt, Delay};
use super::entry::QueueEntry;
use super::look::Look;
use crate::error::Result;
use crate::gpu::nvidia::nvml::Extras;
use crate::gpu::reader::{Answer, Reader, Watch};
use crate::gpu::visible::VisibleGpus;
use crate::ledger::{Ledger, Line, Reach};
use crate::owners;
use crate::units::Moment;

const SLOW_DRIVER: Duration = Duration::from_secs(2);

pub struct Observer<'a> {
    cx: Context<'a>,
    reader: Option<Reader>,
    /// Worked out once: a card that is lost later must not shift the meaning of an inherited index.
    visible: Option<VisibleGpus>,
}

impl<'a> Observer<'a> {
    pub fn new(cx: Context<'a>) -> Self {
        Self { cx, reader: None, visible: None }
    }

    pub fn open_driver(&mut self) -> Result<()> {
        if self.reader.is_none() {
            self.reader = Some(Reader::start()?);
        }
        Ok(())
    }

    pub fn close_driver(&mut self) {
        self.reader = None;
    }

    pub fn has_driver_open(&self) -> bool {
        self.reader.is_some()
    }

    pub fn has_looked(&self) -> bool {
        self.visible.is_some()
    }

    /// Until the next look, the descriptor becomes readable when a GPU's free memory leaves its range.
    pub fn watch(&self, watches: Vec<Watch>) -> Option<BorrowedFd<'_>> {
        self.reader.as_ref().map(|reader| reader.watch(watches))
    }

    /// Also brings what `entry` asks for up to date.
    pub fn observe(&mut self, entry: &mut QueueEntry, has_gathered: bool, wants_load: bool) -> Attempt<Look> {
        let (cx, began) = (self.cx, Moment::now());
        let mut reader = self.reader.take().map_or_else(Reader::start, Ok)?;
        self.await_driver(|until| reader.ready(cx.signals, until))?;
        // The ledger comes first. A job that it shows as ended has then returned its memory in the snapshot.
        let ledger = Ledger::open(cx.ledger_path)?;
        let mut entries = ledger.entries(Some(&entry.waiter))?;
        let limits_load =
            |line: &Line| line.head.record.request.as_ref().is_some_and(|request| request.max_util.is_some());
        let load = wants_load || entries.lines.iter().any(limits_load);
        reader.order(Extras { load, links: cx.spec.options.request.count.is_several() });
        let (snapshot, taken) = self.await_driver(|until| reader.collect(cx.signals, until))?;
        self.reader = Some(reader);

        let parent = bounds::parent(&entries.claims);
        let visible = match &mut self.visible {
            Some(visible) => visible,
            empty => empty.insert(bounds::inherited(cx, &snapshot, parent.is_some())?),
        };
        let Bounds { bars, allowed } = Bounds::check(cx.spec, visible, parent, &snapshot, entry.has_waited())?;
        let before = entry.waiter.ticket;
        entry.ask_for(&snapshot, allowed, parent.map(|parent| parent.id), has_gathered);
        if entry.waiter.ticket != before {
            ledger.regroup(&mut entries, &entry.waiter, Reach::UpToUs)?;
        }
        let owners = owners::find(&snapshot, &entries.claims);
        Ok(Look { us: entry.id(), ledger, entries, snapshot, began, taken, owners, bars, verdicts: Vec::new() })
    }

    /// Says so when the driver is slow. We give no sign of life meanwhile, so the queue moves on without us.
    fn await_driver<T>(&self, mut listen: impl FnMut(Moment) -> Result<Answer<T>>) -> Attempt<T> {
        let patience = self.cx.spec.patience();
        loop {
            match listen(patience.min(Moment::after(SLOW_DRIVER)))? {
                Answer::Got(value) => return Ok(value),
                Answer::Failed(failure) => return Err(failure.into()),
                Answer::Late if patience.has_passed() => return Err(Delay::DriverSilent.into()),
                Answer::Late => self.cx.progress.report_delay(&Delay::DriverSilent),
            }
        }
    }
}
