//! A launch: check the command, wait, then become it.

mod command;
mod limit;
mod protection;
mod ranks;
mod warnings;

use std::convert::Infallible;
use std::ffi::OsString;

use self::command::Command;
use self::protection::JobKeeper;
pub use self::protection::Protection;
use self::ranks::Rank;
use self::warnings::Warnings;
use super::environment::Variables;
use crate::error::{ErrorKind, Result};
use crate::gpu::reader::Reader;
use crate::keeper::JobDescription;
use crate::ledger::format;
use crate::request::{Ids, Limit, WaitOptions};
use crate::sys::signals::Signals;
use crate::view::reporter::Reporter;
use crate::wait::{self, ClaimSpec, Granted};

pub struct Launch {
    pub options: WaitOptions,
    pub protection: Protection,
    pub ids: Ids,
    pub fallback_cpu: bool,
    pub command: Vec<OsString>,
}

impl Launch {
    /// `reader` is one that has been started already.
    pub fn run(self, reader: Option<Reader>) -> Result<Infallible> {
        let command = Command::check(&self.command)?;
        let signals = Signals::block()?;
        let reporter = Reporter::new(self.options.verbosity);
        let warnings = Warnings::about(&self.command, &self.options);
        if let Some(warning) = &warnings.before_wait {
            reporter.warn(warning);
        }
        let spec = ClaimSpec {
            hold: self.protection.hold,
            ids: self.ids,
            ..ClaimSpec::new(&self.options, format::ClaimKind::Job, &command.name())
        };
        let rank = Rank::of_this_process();
        let outcome = match rank {
            Some(rank) => ranks::until_granted(rank, &spec, reader, &signals, &reporter),
            None => wait::until_granted(&spec, reader, &signals, &reporter),
        };
        // Lives until the exec, and is given back if that fails.
        let _claim = match outcome {
            Ok(granted) => {
                if let Some(warning) = warnings.once_granted(granted.record.gpus.len()) {
                    reporter.warn(&warning);
                }
                Some(self.prepare(granted, &signals, &reporter)?)
            }
            Err(error) if self.fallback_cpu && matches!(error.kind, ErrorKind::NoGpu | ErrorKind::GaveUp) => {
                reporter.say_always(&format!("running without a GPU: {}", error.message));
                Variables::without_gpu().export();
                None
            }
            Err(error) => return Err(error),
        };
        rank.into_iter().for_each(Rank::mark_as_served);
        signals.check()?;
        drop(signals);
        Err(command.exec())
    }

    fn prepare(&self, mut granted: Granted, signals: &Signals, reporter: &Reporter) -> Result<Granted> {
        let mut keeper = JobKeeper::of(&mut granted, self.protection.limit == Some(Limit::Hard));
        let mut variables =
            wait::patiently(signals, reporter, || Variables::for_grant(&granted, self.ids, true, signals))?;
        let in_force =
            self.protection.apply(&granted, &mut keeper, &mut variables, &self.command, signals, reporter)?;
        reporter.say(&(granted.describe("using") + in_force));
        variables.export();
        granted.claim.keep_across_exec();
        keeper.confirm(&JobDescription::default(), signals)?;
        Ok(granted)
    }
}
