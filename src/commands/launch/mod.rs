//! A launch: check the command, wait, then become it.

mod command;
mod detach;
mod job;
mod limit;
mod name;
mod protection;
mod ranks;
mod warnings;
mod words;

use std::ffi::OsString;

use self::command::Command;
use self::detach::{Detached, Side};
pub use self::job::JobOptions;
use self::protection::JobKeeper;
pub use self::protection::Protection;
use self::ranks::Rank;
use self::warnings::Warnings;
use super::environment::Variables;
use super::jobs::after::After;
use crate::error::{ErrorKind, Result};
use crate::gpu::reader::Reader;
use crate::gpu::slurm;
use crate::history::{self, JobRecord};
use crate::keeper::JobDescription;
use crate::ledger::format::{ClaimKind, Label};
use crate::request::{Ids, Limit, WaitOptions};
use crate::sys::signals::Signals;
use crate::view::reporter::Reporter;
use crate::wait::{self, ClaimSpec, Granted, Prerequisite};

pub struct Launch {
    pub options: WaitOptions,
    pub job: JobOptions,
    pub protection: Protection,
    pub ids: Ids,
    pub fallback_cpu: bool,
    pub command: Vec<OsString>,
    /// What the user may have meant instead. It is said if the command is missing or has to wait.
    pub second_guess: Option<String>,
}

/// What the last steps before the exec share.
struct Start<'a> {
    launch: &'a Launch,
    spec: &'a ClaimSpec<'a>,
    job: JobRecord,
    detached: Option<&'a Detached>,
    signals: &'a Signals,
    reporter: &'a Reporter,
}

impl Launch {
    /// `reader` is one that has been started already. Only the caller of `--detach` gets a status back.
    pub fn run(mut self, reader: Option<Reader>) -> Result<i32> {
        let command = Command::check(&self.command).map_err(|error| match &self.second_guess {
            Some(guess)
                if error.kind == ErrorKind::NotFound && error.hint.as_deref() == Some(command::CHECK_SPELLING) =>
            {
                error.hint(guess)
            }
            _ => error,
        })?;
        let reporter = Reporter::new(self.options.verbosity);
        let program = name::of(&self.command);
        let mut job = job::record(Label::new(&program, self.options.name.as_deref()).text(), &self.command);
        let after = After::find(&self.job.after)?;
        let detached = match self.job.detach.then(|| detach::split(&mut job, &self.job, &self.command)).transpose()? {
            Some(Side::Caller(caller)) => {
                // It is the job's now, and dropping it would kill it.
                std::mem::forget(reader);
                return caller.await_answer(&job, &reporter);
            }
            Some(Side::Job(detached)) => Some(detached),
            None => None,
        };

        let signals = Signals::block()?;
        slurm::fit_to_shards(&mut self.options, &signals)?;
        let warnings = Warnings::about(&self.command, &self.options);
        if let Some(warning) = &warnings.before_wait {
            reporter.warn(warning);
        }
        let name = job.name.clone();
        let usual_run_time = || history::usual_run_time(&job::record(&name, &self.command));
        let spec = ClaimSpec {
            id: job.id,
            hold: self.protection.hold,
            max_time: self.job.time_limit(&reporter)?,
            usual_run_time: self.job.keeps_history.then_some(&usual_run_time),
            after: after.as_ref().map(|after| after as &dyn Prerequisite),
            on_queued: &|| {
                self.second_guess.iter().for_each(|guess| reporter.say(&format!("hint: {guess}")));
                detached.iter().for_each(Detached::queued)
            },
            ids: self.ids,
            ..ClaimSpec::new(&self.options, ClaimKind::Job, &program)
        };
        let rank = Rank::of_this_process();
        // A detached job has left its launcher, and so is no rank of it.
        let outcome = match rank.filter(|_| detached.is_none()) {
            Some(rank) => ranks::until_granted(rank, &spec, reader, &signals, &reporter),
            None => wait::until_granted(&spec, reader, &signals, &reporter),
        };
        let start = Start {
            launch: &self,
            spec: &spec,
            job,
            detached: detached.as_ref(),
            signals: &signals,
            reporter: &reporter,
        };
        // Lives until the exec, and is given back if that fails.
        let _claim = match outcome {
            Ok(granted) => {
                if let Some(warning) = warnings.once_granted(granted.record.gpus.len()) {
                    reporter.warn(&warning);
                }
                Some(start.on_gpus(granted)?)
            }
            Err(error) if self.fallback_cpu && matches!(error.kind, ErrorKind::NoGpu | ErrorKind::GaveUp) => {
                if let Some(after) = &after {
                    after.await_alone(&spec, &signals, &reporter)?;
                }
                reporter.say_always(&format!("running without a GPU: {}", error.message));
                start.without_gpu()?;
                None
            }
            Err(error) => return Err(error),
        };
        rank.into_iter().for_each(Rank::mark_as_served);
        signals.check()?;
        drop(signals);
        Err(command.exec())
    }
}

impl Start<'_> {
    fn on_gpus(self, mut granted: Granted) -> Result<Granted> {
        let Self { launch, spec, signals, reporter, .. } = self;
        let is_needed = launch.protection.limit == Some(Limit::Hard) || launch.job.needs_keeper(spec);
        let mut keeper = JobKeeper::of(&mut granted, is_needed);
        let mut variables =
            wait::patiently(signals, reporter, || Variables::for_grant(&granted, launch.ids, true, signals))?;
        let in_force =
            launch.protection.apply(&granted, &mut keeper, &mut variables, &launch.command, signals, reporter)?;
        if matches!(keeper, JobKeeper::Missing) && spec.max_time.is_some() {
            reporter.warn("the job runs without a time limit, since its keeper could not be started");
        }
        let description = self.begin(Some(&granted))?;
        reporter.say(&(granted.describe("using") + in_force));
        variables.export();
        granted.claim.keep_across_exec();
        let holds_memory = matches!(keeper, JobKeeper::Holding(_));
        keeper.confirm(&JobDescription { holds_memory, ..description }, signals)?;
        Ok(granted)
    }

    fn without_gpu(self) -> Result<()> {
        let (is_needed, signals) = (self.launch.job.needs_keeper(self.spec), self.signals);
        self.begin(None)?.keep_without_gpu(is_needed, signals)?;
        Variables::without_gpu().export();
        Ok(())
    }

    /// From here on the job counts as started.
    fn begin(self, granted: Option<&Granted>) -> Result<JobDescription> {
        let description = self.launch.job.describe(self.job, self.spec, granted);
        if let Some(detached) = self.detached {
            self.signals.check()?;
            detached.starting(&description.job);
        }
        Ok(description)
    }
}
