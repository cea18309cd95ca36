//! Tells the queue of a change to the claims that no process's exit announces.

use std::collections::HashSet;

use crate::ledger::Ledger;
use crate::ledger::wake::{self, Wake};

pub fn wake(ledger: &Ledger) {
    let mut woken = HashSet::new();
    for ticket in ledger.tickets().unwrap_or_default() {
        let watcher = (ticket.scope, ticket.user);
        if !woken.contains(&watcher) && ledger.was_heard_from(ticket) && wake::send(ticket.id, Wake::QueueChanged) {
            woken.insert(watcher);
        }
    }
}
