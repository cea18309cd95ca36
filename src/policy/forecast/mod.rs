//! When waiters will start: the planner, run on an imagined future in which nobody else arrives.
//!
//! It is for people, and no decision rests on it. What has no known end is imagined twice, as staying for ever and as
//! leaving at once. A start that differs between the two depends on it, and is not told.

mod ends;
mod future;
mod memory;
mod queue;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use self::future::Future;
use self::queue::Unknowns;
use super::input::PolicyInput;
use super::order::Order;
use crate::error::Result;
use crate::grant::Id;
use crate::ledger::Waiter;
use crate::ledger::format::Ticket;
use crate::units::Moment;

/// Each step into the future judges one waiter of every line, so the forecast ends where the queue has more.
const MOST_LINES: usize = 64;
/// The verdicts that one future may take, for each waiter that is within reach.
const VERDICTS_EACH: usize = 16;
/// The two futures agree if they differ by at most one part in this many of the wait.
const AGREEMENT: u32 = 10;
const FURTHEST: Duration = Duration::from_secs(366 * 86400);

/// By waiter. Those whose turn has come already are left out.
pub type Starts = HashMap<Id, Moment>;

#[derive(Clone, Copy)]
pub struct Question<'a> {
    /// When a running job will end, going by its earlier runs.
    pub expected_end: &'a dyn Fn(Id) -> Option<Moment>,
    /// The only waiter whose start is wanted.
    pub us: Option<&'a Waiter>,
    /// How many places of the queue to look at. It bounds the cost.
    pub reach: usize,
}

pub fn starts(input: PolicyInput<'_>, question: Question<'_>) -> Result<Starts> {
    // Most of a long queue is behind too many of its own user's, which takes no file to see.
    let is_far_back = |us: &Waiter| {
        let earlier = input.entries.tickets.iter().take_while(|ticket| **ticket < us.ticket);
        earlier.filter(|ticket| ticket.user == us.ticket.user).count() >= question.reach
    };
    if question.us.is_some_and(is_far_back) {
        return Ok(Starts::new());
    }
    let ends = ends::of_claims(&input, question.expected_end);
    if ends.is_empty() {
        return Ok(Starts::new());
    }
    let (tickets, wanted) = (within_reach(input, question)?, question.us.map(|us| us.ticket.id));
    if wanted.is_some_and(|us| !tickets.iter().any(|ticket| ticket.id == us)) {
        return Ok(Starts::new());
    }
    let imagine = |unknowns| -> Result<(Starts, bool)> {
        let mut future = Future::new(input, question.us, tickets.clone(), ends.clone(), unknowns);
        Ok((future.play(wanted, question.reach * VERDICTS_EACH)?, future.has_met_unknowns()))
    };
    let (mut starts, is_in_doubt) = imagine(Unknowns::Stay)?;
    starts.retain(|&id, &mut start| wanted.is_none_or(|us| us == id) && start - input.now <= FURTHEST);
    if is_in_doubt && !starts.is_empty() {
        let (others, _) = imagine(Unknowns::Leave)?;
        let agree = |a: Moment, b: Moment| a.abs_diff(b) <= (a - input.now) / AGREEMENT;
        starts.retain(|id, &mut start| others.get(id).is_some_and(|&other| agree(start, other)));
    }
    Ok(starts)
}

/// The front of the queue, in order of arrival.
fn within_reach(input: PolicyInput<'_>, question: Question<'_>) -> Result<Vec<Ticket>> {
    let (mut tickets, mut lines) = (Order::new(input, question.us).rotation()?, HashSet::new());
    let has_room = |ticket: &&Ticket| {
        lines.insert(ticket.line());
        lines.len() <= MOST_LINES
    };
    tickets.truncate(tickets.iter().take(question.reach).take_while(has_room).count());
    tickets.sort_unstable();
    Ok(tickets)
}
