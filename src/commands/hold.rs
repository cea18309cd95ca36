//! `gpurun hold`: a reservation, with no command.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::error::{self, Error, Result};
use crate::keeper::HoldPurpose;
use crate::ledger::format::ClaimKind;
use crate::request::{Count, WaitOptions};
use crate::sys::signals::Signals;
use crate::units::Moment;
use crate::view::reporter::Reporter;
use crate::wait::{self, ClaimSpec, Granted};

pub struct Hold {
    pub options: WaitOptions,
    pub span: Duration,
    pub keep_warm: bool,
}

impl Hold {
    pub fn run(mut self) -> Result<()> {
        let takes_each = self.options.request.count == Count::All;
        self.options.request.reserve = true;
        self.options.request.gather = self.options.request.count.is_several() && !takes_each;
        if takes_each {
            self.options.request.count = Count::Between(1, u16::MAX.into());
        }
        let signals = Signals::catch()?;
        let reporter = Reporter::new(self.options.verbosity);
        let mut spec = ClaimSpec {
            span: Some(self.span),
            keep_warm: self.keep_warm,
            ..ClaimSpec::new(&self.options, ClaimKind::Reservation, "hold")
        };
        let mut held: Vec<Granted> = Vec::new();
        loop {
            let mut granted = match wait::until_granted(&spec, &signals, &reporter) {
                Ok(granted) => granted,
                Err(error) if held.is_empty() || matches!(error.kind, error::ErrorKind::Signal(_)) => {
                    return Err(error);
                }
                Err(_) if spec.latest_end.has_passed() => break,
                Err(error) => {
                    reporter.warn(&format!("holding no more GPUs: {}", error.message));
                    break;
                }
            };
            // The time runs from the first GPU.
            spec.latest_end = granted.record.until.unwrap_or(spec.latest_end);
            spec.taken.extend(granted.record.gpus.iter().map(|share| share.uuid.clone()));
            let purpose = HoldPurpose::Reservation { until: spec.latest_end, keep_warm: self.keep_warm };
            if granted.keeper.as_mut().map(|keeper| keeper.guard(purpose, &signals)).transpose()? != Some(true) {
                return Err(keeper_ended());
            }
            reporter.say(&granted.describe("holding"));
            let has_all = granted.record.gpus.len() == granted.usable;
            held.push(granted);
            if has_all || !takes_each {
                break;
            }
        }
        stay_until(&held, spec.latest_end, &signals)?;
        reporter.say("the hold has ended");
        Ok(())
    }
}

fn stay_until(held: &[Granted], until: Moment, signals: &Signals) -> Result<()> {
    let keepers: Vec<BorrowedFd<'_>> =
        held.iter().filter_map(|granted| granted.keeper.as_ref()).map(AsFd::as_fd).collect();
    loop {
        let has_lost_keeper = signals.sleep(&keepers, until.min(Moment::after(Duration::from_secs(2))))?.is_some();
        if until.has_passed() {
            return Ok(());
        } else if has_lost_keeper {
            return Err(keeper_ended());
        } else if !held.iter().all(|granted| granted.claim.is_filed()) {
            // Without its claim, the hold would keep out its owner's jobs too.
            return Err(Error::failed("the hold has ended early: its claim was deleted from the ledger"));
        }
    }
}

fn keeper_ended() -> Error {
    Error::failed("the hold has ended early: its keeper was killed")
}
