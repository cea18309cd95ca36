//! A launch's end of whichever keeper its job has.

use crate::error::Result;
use crate::keeper::{GuardOrder, JobDescription, KeeperHandle, PlainKeeper};
use crate::sys::signals::Signals;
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

    /// Returns the path of the guard's library, or why there can be no guard.
    pub fn start_guard(&mut self, order: GuardOrder, signals: &Signals) -> Result<std::result::Result<String, String>> {
        match self {
            Self::Holding(keeper) => keeper.open_guard(order, signals),
            Self::Plain(keeper) => keeper.start_guard(order, signals),
            Self::Missing => Ok(Err("its keeper cannot be started".to_owned())),
        }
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
