//! `--after`: a waiter is filed at once, and takes its place only when other jobs have succeeded.

use super::entry::QueueEntry;
use super::spec::ClaimSpec;
use crate::error::Result;
use crate::grant::Id;
use crate::ledger::{Ledger, QueueRecords};

/// As many as fit in a record with ease.
const MOST_NAMED: usize = 1000;

/// The jobs that our record should name. It fails once one of them has failed.
pub fn awaited(spec: &ClaimSpec<'_>, entry: &QueueEntry, ledger: &Ledger) -> Result<Vec<Id>> {
    let Some(prerequisite) = spec.after.filter(|_| !entry.has_joined()) else { return Ok(Vec::new()) };
    let mut jobs = prerequisite.outstanding()?;
    jobs.truncate(MOST_NAMED);
    let must_let_another_join = jobs.is_empty() && entry.has_waited() && is_behind_another(entry, ledger)?;
    Ok(if must_let_another_join { entry.waiter.record.after.clone() } else { jobs })
}

/// Those who await the same jobs hear of their end in any order, but must join the queue in theirs.
fn is_behind_another(entry: &QueueEntry, ledger: &Ledger) -> Result<bool> {
    let us = entry.waiter.ticket;
    let earlier = ledger.tickets()?.into_iter().rev().filter(|it| *it < us && it.shares_lane_with(us));
    let nearest = earlier.filter_map(|ticket| ledger.awake_waiter(ticket).transpose()).next().transpose()?;
    Ok(nearest.is_some_and(|waiter| !waiter.record.after.is_empty()))
}
