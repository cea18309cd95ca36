//! What keeps a job's promise once it runs: its keeper, a hold and a limit.

use std::ffi::OsString;

use super::limit;
use crate::commands::environment::Variables;
use crate::error::Result;
use crate::keeper::{HoldPurpose, JobDescription, KeeperHandle, PlainKeeper};
use crate::request::{HoldMode, Limit};
use crate::sys::signals::Signals;
use crate::view::reporter::Reporter;
use crate::wait::Granted;

pub enum JobKeeper {
    Holding(KeeperHandle),
    Plain(PlainKeeper),
    /// One cannot be had here, or would not be invisible.
    Missing,
}

impl JobKeeper {
    /// The keeper that the wait has left us, or else a new one. One that `is_needed` for an option of the
    /// user's is started even where it would not be invisible.
    pub fn of(granted: &mut Granted, is_needed: bool) -> Self {
        if let Some(keeper) = granted.keeper.take() {
            return Self::Holding(keeper);
        }
        let start = || PlainKeeper::start(is_needed).inspect(|keeper| keeper.assign(granted.id, &granted.record));
        granted
            .plain_keeper
            .take()
            .filter(|keeper| !keeper.has_ended())
            .or_else(start)
            .map_or(Self::Missing, Self::Plain)
    }

    /// The last thing before the exec.
    pub fn confirm(self, description: &JobDescription, signals: &Signals) -> Result<()> {
        match self {
            Self::Holding(keeper) => keeper.confirm(description),
            Self::Plain(keeper) => keeper.confirm(description, signals)?,
            Self::Missing => {}
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default)]
pub struct Protection {
    pub hold: Option<HoldMode>,
    pub limit: Option<Limit>,
}

impl Protection {
    /// Returns the end of the launch's line, which says what the guard has in force.
    pub fn apply(
        self,
        granted: &Granted,
        keeper: &mut JobKeeper,
        variables: &mut Variables,
        _command: &[OsString],
        signals: &Signals,
        reporter: &Reporter,
    ) -> Result<&'static str> {
        if self.limit == Some(Limit::Soft) {
            limit::add(variables, reporter);
        }
        if let (JobKeeper::Holding(keeper), Some(mode)) = (keeper, self.hold) {
            if granted.gpus().iter().any(|gpu| gpu.processes.is_none()) && mode != HoldMode::UntilExec {
                reporter.warn("this driver does not list processes, so the hold ends as the command starts");
            }
            if let Some(ending) = keeper.guard(HoldPurpose::Job(mode), signals)? {
                reporter.warn(&format!("the command starts without a hold: its keeper {ending}"));
            }
        }
        Ok("")
    }
}
