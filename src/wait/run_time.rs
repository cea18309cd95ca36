//! How long our job will run, which those behind us need to tell when they will start.

use std::time::Duration;

use super::context::Context;
use super::entry::QueueEntry;
use crate::error::{ErrorKind, Result};
use crate::ledger::Ledger;
use crate::sys::channel::Reply;
use crate::sys::helper;
use crate::units::Moment;

/// The history may be in a home folder that hangs.
const PATIENCE: Duration = Duration::from_millis(250);

/// Lowers the run time in our record to what earlier runs have taken. Only for a launch that really waits.
pub fn publish_usual(cx: Context<'_>, entry: &mut QueueEntry, ledger: &Ledger) -> Result<()> {
    let Some(look_up) = cx.spec.usual_run_time else { return Ok(()) };
    let usual = match helper::ask(cx.signals, Moment::after(PATIENCE).min(cx.spec.deadline()), look_up) {
        Ok(Reply::Got(Some(usual))) => usual,
        Err(error) if matches!(error.kind, ErrorKind::Signal(_)) => return Err(error),
        _ => return Ok(()),
    };
    entry.waiter.record.runs_at_most(usual);
    entry.file(ledger).map(drop)
}
