//! The order of turns: by arrival within a user, and users in rotation.

use std::collections::HashMap;

use crate::grant::Uuid;
use crate::ledger::Entries;
use crate::ledger::format::{Place, Ticket, Turn};
use crate::units::Moment;

pub type Turns = HashMap<u32, Vec<Turn>>;

/// The place of each of these waiters, given with the GPUs that it may use.
///
/// A grant sends its user's later requests for that GPU to the back. It never moves earlier ones,
/// so a request is sent back a bounded number of times.
pub fn places(waiters: &[(Ticket, &[Uuid])], turns: &Turns) -> Vec<Place> {
    let mut by_arrival: Vec<usize> = (0..waiters.len()).collect();
    by_arrival.sort_by_key(|&waiter| waiters[waiter].0);
    let mut places = vec![Place::default(); waiters.len()];
    // Keeps a request behind its user's earlier ones wherever they compete for a GPU.
    let mut latest: HashMap<(u32, &Uuid), Moment> = HashMap::new();
    for waiter in by_arrival {
        let (ticket, allowed) = waiters[waiter];
        let served = turns
            .get(&ticket.user)
            .into_iter()
            .flatten()
            .filter(|turn| turn.arrived < ticket.arrived && allowed.contains(&turn.uuid));
        let earlier = allowed.iter().filter_map(|gpu| latest.get(&(ticket.user, gpu)).copied());
        let since = served.map(|turn| turn.granted).chain(earlier).fold(ticket.arrived, Moment::max);
        latest.extend(allowed.iter().map(|gpu| ((ticket.user, gpu), since)));
        places[waiter] = Place { since, arrived: ticket.arrived };
    }
    places
}

/// The whole queue, in the order in which it would start if every request were alike.
pub fn rotation(entries: &Entries) -> Vec<Ticket> {
    let heads: Vec<(Ticket, &[Uuid])> =
        entries.lines.iter().map(|line| (line.head.ticket, &line.head.record.allowed[..])).collect();
    let mut first: HashMap<u32, Place> = HashMap::new();
    for ((ticket, _), place) in heads.iter().zip(places(&heads, &entries.turns)) {
        first.entry(ticket.user).and_modify(|first| *first = place.min(*first)).or_insert(place);
    }
    let mut tickets: Vec<Ticket> = entries.lines.iter().flat_map(|line| line.tickets.iter().copied()).collect();
    tickets.sort_unstable();
    let mut rounds: HashMap<u32, usize> = HashMap::new();
    let mut keyed: Vec<(usize, Place, Ticket)> = tickets
        .into_iter()
        .map(|ticket| {
            (*rounds.entry(ticket.user).and_modify(|round| *round += 1).or_default(), first[&ticket.user], ticket)
        })
        .collect();
    keyed.sort_unstable();
    keyed.into_iter().map(|(_, _, ticket)| ticket).collect()
}
