//! What keeps a job's promise once it runs: its keeper, a hold and a limit.

mod job_keeper;

use std::ffi::OsString;

use itertools::Itertools;

pub use self::job_keeper::JobKeeper;
use super::limit;
use crate::commands::environment::Variables;
use crate::error::Result;
use crate::guard::loader;
use crate::keeper::{GuardOrder, HoldPurpose, guard_obstacle};
use crate::request::{HoldMode, Limit};
use crate::sys::signals::Signals;
use crate::view::reporter::Reporter;
use crate::wait::Granted;

#[derive(Clone, Copy, Default)]
pub struct Protection {
    pub hold: Option<HoldMode>,
    pub limit: Option<Limit>,
    /// The guard measures the job, and raises its claim when it outgrows it.
    pub may_grow: bool,
}

impl Protection {
    /// Returns the end of the launch's line, which says what the guard has in force.
    pub fn apply(
        self,
        granted: &Granted,
        keeper: &mut JobKeeper,
        variables: &mut Variables,
        command: &[OsString],
        signals: &Signals,
        reporter: &Reporter,
    ) -> Result<&'static str> {
        let mut in_force = self;
        if self.hold == Some(HoldMode::UntilExit) && !matches!(keeper, JobKeeper::Holding(_)) {
            in_force.hold = None;
        }
        let mut guard_variables = Vec::new();
        if in_force.may_grow || !in_force.guarantee().is_empty() {
            match in_force.start_guard(granted, keeper, signals)? {
                Ok(library) => guard_variables = loader::variables(&library, granted.id, command),
                Err(cause) => in_force = in_force.without_guard(&cause, reporter),
            }
        }
        if let (JobKeeper::Holding(keeper), Some(mode)) = (keeper, in_force.hold) {
            let is_unlisted = granted.gpus().iter().any(|gpu| gpu.processes.is_none());
            if is_unlisted && mode != HoldMode::UntilExec {
                let until = if mode == HoldMode::UntilExit {
                    "lasts only while the job is on the GPU"
                } else {
                    "ends as the command starts"
                };
                reporter.warn(&format!("this driver does not list processes, so the hold {until}"));
            }
            if let Some(ending) = keeper.keep(HoldPurpose::Job(mode), signals)? {
                reporter.warn(&format!("the command starts without a hold: its keeper {ending}"));
                (in_force, guard_variables) =
                    (Self { hold: None, limit: in_force.limit.and(Some(Limit::Soft)), may_grow: false }, Vec::new());
            }
        }
        if in_force.limit == Some(Limit::Soft) {
            limit::add(variables, reporter);
        }
        variables.0.extend(guard_variables);
        Ok(in_force.guarantee())
    }

    /// Empty where the guard keeps no promise.
    fn guarantee(self) -> &'static str {
        match (self.hold == Some(HoldMode::UntilExit), self.limit == Some(Limit::Hard)) {
            (true, true) => ", guarded as floor and cap",
            (true, false) => ", guarded as a floor",
            (false, true) => ", guarded as a cap",
            (false, false) => "",
        }
    }

    fn start_guard(
        self,
        granted: &Granted,
        keeper: &mut JobKeeper,
        signals: &Signals,
    ) -> Result<std::result::Result<String, String>> {
        if let Some(obstacle) = guard_obstacle(&granted.snapshot, &granted.gpus()) {
            return Ok(Err(obstacle));
        }
        let (claim, shares, is_capped) = (granted.id, granted.record.gpus.clone(), self.limit == Some(Limit::Hard));
        keeper
            .start_guard(GuardOrder { claim, command: std::process::id(), shares, hold: self.hold, is_capped }, signals)
    }

    /// The nearest that needs no guard.
    fn without_guard(self, cause: &str, reporter: &Reporter) -> Self {
        let has_floor = self.hold == Some(HoldMode::UntilExit);
        let instead =
            [has_floor.then_some("--hold=between-steps"), (self.limit == Some(Limit::Hard)).then_some("--limit")];
        let instead = instead.into_iter().flatten().join(" and ");
        if !instead.is_empty() {
            reporter.warn(&format!("the guard cannot be used: {cause}; the job runs with {instead} instead"));
        } else if reporter.is_verbose() {
            reporter
                .say(&format!("the guard cannot be used: {cause}; the peak is polled, and the claim stays as it is"));
        }
        Self {
            may_grow: false,
            hold: if has_floor { Some(HoldMode::BetweenSteps) } else { self.hold },
            limit: self.limit.and(Some(Limit::Soft)),
        }
    }
}
