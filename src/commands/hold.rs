//! `gpurun hold`: a reservation, with no command.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::error::{self, Error, Result};
use crate::keeper::Duty;
use crate::ledger::format::Kind;
use crate::request::{Ask, Count};
use crate::sys::signals::Signals;
use crate::units::Moment;
use crate::view::reporter::Voice;
use crate::wait::{self, Granted, Wish};

pub struct Hold {
    pub ask: Ask,
    pub span: Duration,
    pub keep_warm: bool,
}

impl Hold {
    pub fn run(mut self) -> Result<()> {
        let takes_each = self.ask.request.count == Count::All;
        self.ask.request.reserve = true;
        self.ask.request.gather = self.ask.request.count.is_several() && !takes_each;
        if takes_each {
            self.ask.request.count = Count::Between(1, u16::MAX.into());
        }
        let signals = Signals::catch()?;
        let voice = Voice::new(self.ask.verbosity);
        let mut wish = Wish {
            span: Some(self.span),
            keep_warm: self.keep_warm,
            ..Wish::new(&self.ask, Kind::Reservation, "hold")
        };
        let mut held: Vec<Granted> = Vec::new();
        loop {
            let mut granted = match wait::until_granted(&wish, &signals, &voice) {
                Ok(granted) => granted,
                Err(error) if held.is_empty() || matches!(error.kind, error::Kind::Signal(_)) => return Err(error),
                Err(_) if wish.latest_end.has_passed() => break,
                Err(error) => {
                    voice.warn(&format!("holding no more GPUs: {}", error.message));
                    break;
                }
            };
            // The time runs from the first GPU.
            wish.latest_end = granted.record.until.unwrap_or(wish.latest_end);
            wish.taken.extend(granted.record.gpus.iter().map(|share| share.uuid.clone()));
            let duty = Duty::Reservation { until: wish.latest_end, keep_warm: self.keep_warm };
            if granted.keeper.as_mut().map(|keeper| keeper.guard(duty, &signals)).transpose()? != Some(true) {
                return Err(keeper_ended());
            }
            voice.say(&granted.describe("holding"));
            let has_all = granted.record.gpus.len() == granted.usable;
            held.push(granted);
            if has_all || !takes_each {
                break;
            }
        }
        sit(&held, wish.latest_end, &signals)?;
        voice.say("the hold has ended");
        Ok(())
    }
}

fn sit(held: &[Granted], until: Moment, signals: &Signals) -> Result<()> {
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
