//! A launch: check the command, wait, then become it.

mod command;
mod limit;
mod ranks;
mod warnings;

use std::convert::Infallible;
use std::ffi::OsString;

use self::command::Command;
use self::ranks::Rank;
use self::warnings::Warnings;
use super::environment::Variables;
use crate::error::{ErrorKind, Result};
use crate::gpu::reader::Reader;
use crate::keeper::{HoldPurpose, PlainKeeper};
use crate::ledger::format;
use crate::request::{HoldMode, Ids, WaitOptions};
use crate::sys::signals::Signals;
use crate::view::reporter::Reporter;
use crate::wait::{self, ClaimSpec, Granted};

pub struct Launch {
    pub options: WaitOptions,
    pub hold: Option<HoldMode>,
    pub limit: bool,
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
            hold: self.hold,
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
        let plain_keeper = if granted.keeper.is_none() { plain_keeper(&mut granted) } else { None };
        let mut variables =
            wait::patiently(signals, reporter, || Variables::for_grant(&granted, self.ids, true, signals))?;
        if self.limit {
            limit::add(&mut variables, reporter);
        }
        if let (Some(mut keeper), Some(mode)) = (granted.keeper.take(), self.hold) {
            if granted.gpus().iter().any(|gpu| gpu.processes.is_none()) && mode != HoldMode::UntilExec {
                reporter.warn("this driver does not list processes, so the hold ends as the command starts");
            }
            if let Some(ending) = keeper.guard(HoldPurpose::Job(mode), signals)? {
                reporter.warn(&format!("the command starts without a hold: its keeper {ending}"));
            }
            keeper.let_go();
        }
        reporter.say(&granted.describe("using"));
        variables.export();
        granted.claim.keep_across_exec();
        plain_keeper.map_or(Ok(()), |keeper| keeper.confirm(signals))?;
        Ok(granted)
    }
}

/// The keeper that the wait has left us, or else a new one.
fn plain_keeper(granted: &mut Granted) -> Option<PlainKeeper> {
    let start = || PlainKeeper::start().inspect(|keeper| keeper.assign(granted.id, &granted.record));
    granted.plain_keeper.take().filter(|keeper| !keeper.has_ended()).or_else(start)
}
