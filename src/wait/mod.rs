//! The loop that joins the driver, the ledger and the policy: observe, decide, then commit or sleep.

mod bounds;
mod commit;
mod context;
mod decide;
mod delay;
mod entry;
mod exits;
mod granted;
mod holding;
mod look;
mod observe;
mod report;
mod schedule;
mod sleep;
mod spec;

use std::time::Duration;

use self::commit::Commit;
use self::context::Context;
use self::decide::Decider;
use self::delay::{Attempt, Delay, Interruption};
use self::entry::QueueEntry;
pub use self::granted::Granted;
use self::holding::Holding;
use self::look::Look;
use self::observe::Observer;
use self::report::Progress;
use self::sleep::{Sleeper, Upkeep};
pub use self::spec::ClaimSpec;
use crate::error::Result;
use crate::keeper;
use crate::ledger::Ledger;
use crate::sys::signals::Signals;
use crate::units::Moment;
use crate::view::reporter::Reporter;

/// How long errors of the driver are retried.
const GRACE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(250);

struct Wait<'a> {
    cx: Context<'a>,
    entry: QueueEntry,
    observer: Observer<'a>,
    decider: Decider,
    holding: Holding<'a>,
    sleeper: Sleeper<'a>,
    /// Since when every look has failed.
    failing_since: Option<Moment>,
}

pub fn until_granted(spec: &ClaimSpec<'_>, signals: &Signals, reporter: &Reporter) -> Result<Granted> {
    let (progress, ledger_path) = (&Progress::new(spec, signals, reporter), &Ledger::path());
    let cx = Context { spec, signals, reporter, progress, ledger_path };
    let mut observer = Observer::new(cx);
    // First, so that the driver starts while we do the rest.
    observer.open_driver()?;
    let mut wait = Wait {
        cx,
        entry: QueueEntry::new(spec.options, spec.label.clone(), spec.arrived),
        observer,
        decider: Decider::new(spec.options),
        holding: Holding::new(cx),
        sleeper: Sleeper::new(cx),
        failing_since: None,
    };
    let outcome = wait.run();
    reporter.clear();
    if outcome.is_err() {
        wait.withdraw();
    }
    outcome
}

impl Wait<'_> {
    fn run(&mut self) -> Result<Granted> {
        loop {
            self.entry.touch();
            self.holding.heartbeat();
            self.cx.spec.check_holder()?;
            match self.step() {
                Ok(Some(granted)) => return Ok(granted),
                Ok(None) => {}
                Err(Interruption::Delayed(delay)) => self.retry(delay)?,
                Err(Interruption::Failed(error)) => return Err(error),
            }
            if self.cx.spec.patience().has_passed() {
                return Err(self.cx.progress.give_up());
            }
        }
    }

    /// Observe, decide, then commit or sleep.
    fn step(&mut self) -> Attempt<Option<Granted>> {
        let has_gathered = self.holding.gathered.is_some();
        let mut look = self.observer.observe(&mut self.entry, has_gathered, false)?;
        self.decider.decide(&mut look);
        if look.needs_load() {
            look = self.observer.observe(&mut self.entry, has_gathered, true)?;
            self.decider.decide(&mut look);
        }
        self.failing_since = None;
        self.holding.prepare(&look)?;
        match commit::wanted(self.cx.spec, &look, &self.holding) {
            Some(_) => self.commit(look),
            None => self.sleep(look).map(|()| None),
        }
    }

    fn commit(&mut self, mut look: Look) -> Attempt<Option<Granted>> {
        let (claim, record) =
            match commit::commit(self.cx, &mut look, &self.entry.waiter, &mut self.decider, &mut self.holding)? {
                Commit::Claimed(claim, record) => (claim, *record),
                Commit::Gathered => {
                    self.entry.announce(&look.entries.tickets);
                    return Ok(None);
                }
                Commit::Outdated => return Ok(None),
            };
        self.entry.leave();
        self.entry.announce(&look.entries.tickets);
        self.cx.progress.report_each_gpu(&look);
        keeper::await_reservations(&look.ledger, &record, &look.entries, self.cx.signals)?;
        let (keeper, usable, waited) = (self.holding.keeper.take(), look.usable().len(), self.cx.progress.waited());
        Ok(Some(Granted { id: look.us, keeper, claim, record, usable, snapshot: look.snapshot, waited }))
    }

    fn sleep(&mut self, look: Look) -> Attempt<()> {
        let Self { cx, entry, observer, decider, holding, sleeper, .. } = self;
        if cx.spec.is_single_look() {
            cx.progress.report_reason(&look, entry.waiter.ticket);
            return Err(cx.progress.give_up().into());
        }
        entry.waiter.record.closes = decider.closures(&look);
        // Nobody could wake us before we were filed, so we may have missed a change.
        if !entry.file(&look.ledger)? || cx.spec.options.interval.is_some() {
            cx.progress.report_reason(&look, entry.waiter.ticket);
            sleeper.sleep(look, decider, Upkeep { entry, observer, holding })?;
        }
        Ok(())
    }

    fn retry(&mut self, delay: Delay) -> Result<()> {
        let Context { spec, signals, progress, ledger_path, .. } = self.cx;
        if let Delay::Passing(error) = &delay {
            let grace = if spec.is_single_look() { RETRY * 2 } else { GRACE };
            if (*self.failing_since.get_or_insert_with(Moment::now) + grace).has_passed() {
                return Err(error.clone());
            }
            self.observer.close_driver();
            self.decider.stop_watching();
        } else if spec.is_single_look() {
            progress.report_delay(&delay);
            return Err(progress.give_up());
        } else if self.observer.has_looked() {
            self.entry.file(&Ledger::open(ledger_path)?)?;
        }
        progress.report_delay(&delay);
        signals.sleep(&[], Moment::after(RETRY).min(spec.patience())).map(drop)
    }

    /// Leaves the queue without a grant.
    fn withdraw(&mut self) {
        if self.entry.has_waited() {
            self.entry.leave();
            self.holding.release();
            if self.observer.has_driver_open() {
                let tickets = Ledger::open(self.cx.ledger_path).and_then(|ledger| ledger.tickets());
                self.entry.announce(&tickets.unwrap_or_default());
            }
        }
    }
}
