//! Plays the queue through, in order of turns, against one snapshot.
//!
//! Waiters that see the same compute the same plan, and each acts only on its own part of it.

use super::input::PolicyInput;
use super::order::{Contender, Order};
use super::planner::{Planner, Sweeps, Viewpoint};
use super::verdict::{Decision, Verdict};
use crate::error::Result;
use crate::ledger::format::{ClaimKind, Place, Ticket, Turn};

/// How much of the queue to judge. Every plan ends with its maker's own start, if it comes to that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Up to the maker's own verdict, and this many more.
    Beyond(usize),
    Everyone,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// In order of turns. Of waiters that ask for the same, none is judged after the first that must wait.
    pub verdicts: Vec<Verdict>,
    pub is_complete: bool,
}

impl Plan {
    pub fn verdict_for(&self, ticket: Ticket) -> Option<&Verdict> {
        self.verdicts.iter().find(|verdict| verdict.speaks_for(ticket))
    }
}

pub fn plan(input: PolicyInput<'_>, viewpoint: Option<Viewpoint<'_>>, extent: Extent) -> Result<Plan> {
    let us = viewpoint.map(|viewpoint| viewpoint.us);
    let (mut order, mut planner) = (Order::new(input, us), Planner::new(input, viewpoint));
    let mut last = usize::MAX;
    while let Some(contender) = order.next()? {
        let position = planner.verdicts.len();
        let sweeps = sweeps(&planner, &mut order, &contender)?;
        let (verdict, granted) = planner.judge(&contender, &sweeps);
        let ticket = verdict.waiter.ticket;
        match &verdict.decision {
            _ if !verdict.takes_turn() => order.keep_waiting(&contender),
            Decision::Start { .. } if us.is_some_and(|us| us.ticket == ticket) => last = position,
            _ => {}
        }
        if let (Some(us), Extent::Beyond(more)) = (us, extent)
            && verdict.speaks_for(us.ticket)
        {
            last = last.min(position + more);
        }
        let turn = |&gpu: &usize| Turn {
            uuid: input.snapshot.gpus[gpu].uuid.clone(),
            arrived: ticket.arrived,
            granted: planner.now,
        };
        order.count_turns(ticket.user, granted.iter().map(turn));
        if position == last {
            return Ok(Plan { verdicts: planner.verdicts, is_complete: false });
        }
    }
    Ok(Plan { verdicts: planner.verdicts, is_complete: true })
}

/// The plan of a waiter that could neither start nor keep a GPU even if it were first in the queue.
/// That is the usual case on a full machine, and telling it needs nobody else's record.
pub fn plan_alone(input: PolicyInput<'_>, viewpoint: Viewpoint<'_>) -> Result<Option<Plan>> {
    let arrived = viewpoint.us.ticket.arrived;
    let contender = as_contender(&input, viewpoint, Place { since: arrived, arrived });
    let mut planner = Planner::new(input, Some(viewpoint));
    let sweeps = sweeps(&planner, &mut Order::new(input, None), &contender)?;
    let is_out_of_reach = match &planner.judge(&contender, &sweeps).0.decision {
        Decision::Wait { closes, gathers, is_settling, .. } => closes.is_empty() && gathers.is_empty() && !is_settling,
        Decision::Start { .. } => false,
    };
    Ok(is_out_of_reach.then_some(Plan { verdicts: planner.verdicts, is_complete: false }))
}

/// Judges the maker of `plan` again, on newer claims and a newer snapshot of the same GPUs. Those
/// ahead of it keep what the plan gave them, so this takes no longer in a long queue.
pub fn recheck(input: PolicyInput<'_>, viewpoint: Viewpoint<'_>, plan: Plan) -> Plan {
    let mut planner = Planner::new(input, Some(viewpoint));
    for verdict in plan.verdicts {
        if verdict.id() == viewpoint.us.ticket.id {
            planner.judge(&as_contender(&input, viewpoint, verdict.place), &Sweeps::new());
            break;
        }
        // One that has started since is among the claims now.
        if input.entries.claim(verdict.id()).is_none_or(|claim| claim.record.kind == ClaimKind::Gathering) {
            planner.replay(verdict);
        }
    }
    Plan { verdicts: planner.verdicts, is_complete: false }
}

fn as_contender(input: &PolicyInput<'_>, viewpoint: Viewpoint<'_>, place: Place) -> Contender {
    Contender { waiter: viewpoint.us.clone(), allowed: input.positions(&viewpoint.us.record.allowed), place }
}

/// The other users with jobs here that have had their turn since the contender took its place, and wait for more.
fn sweeps(planner: &Planner<'_>, order: &mut Order<'_>, contender: &Contender) -> Result<Sweeps> {
    let mut sweeps = Sweeps::new();
    for &user in planner.users_with_jobs.iter().filter(|&&user| user != contender.waiter.ticket.user) {
        sweeps.extend(order.sweep_of(user, contender)?.map(|gpus| (user, gpus.to_vec())));
    }
    Ok(sweeps)
}
