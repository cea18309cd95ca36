//! Reads the queue. Of waiters that ask for the same, only the first is opened.

use std::collections::HashMap;

use super::folder::{Entry, Folder, leads_to};
use super::format::{FORMAT, Ticket, WaiterRecord};
use crate::error::Result;
use crate::sys::lock::{self, FIRST_BYTE, Holder};
use crate::sys::process::boot_id;

#[derive(Clone, Debug)]
pub struct Waiter {
    pub ticket: Ticket,
    /// As numbered here.
    pub pid: Option<u32>,
    pub record: WaiterRecord,
    pub is_suspended: bool,
}

/// One user's waiters that ask for exactly the same, in order of arrival.
#[derive(Clone, Debug)]
pub struct Line {
    /// Known to be alive and awake.
    pub head: Waiter,
    /// The head first. The others are checked when they get there.
    pub tickets: Vec<Ticket>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Leaves out our user's later requests, which have no say in our own turn.
    UpToUs,
    Everyone,
}

/// Every name in the queue, dead ones too, in order of arrival.
pub fn tickets(queue: &Folder) -> Result<Vec<Ticket>> {
    let mut tickets = queue.list(Ticket::parse)?;
    tickets.sort_unstable();
    Ok(tickets)
}

/// The waiter behind a ticket, if it lives. A dead one's record is removed where we may.
pub fn waiter(queue: &Folder, ticket: Ticket) -> Result<Option<Waiter>> {
    let name = ticket.file();
    let Some(entry) = queue.entry(&name)? else { return Ok(None) };
    let Some(locker) = lock::writer(&*entry.file, FIRST_BYTE) else {
        // A waiter that replaces its record unlocks the old one, which we may have just opened.
        if !leads_to(&queue.path.join(&name), &entry.file) {
            return Ok(queue
                .entry(&name)?
                .and_then(|entry| living(ticket, &entry, lock::writer(&*entry.file, FIRST_BYTE)?)));
        }
        queue.discard(&name, &entry);
        return Ok(None);
    };
    Ok(living(ticket, &entry, locker))
}

fn living(ticket: Ticket, entry: &Entry, locker: Holder) -> Option<Waiter> {
    let mut record = entry
        .record::<WaiterRecord>()
        .filter(|record| entry.may_be_owned_by(ticket.user) && record.boot == boot_id())?;
    // A later format may ask for things that this version would misjudge.
    record.request.take_if(|_| record.format > FORMAT);
    Some(Waiter { ticket, pid: locker.pid, record, is_suspended: !entry.was_touched_lately() })
}

pub fn awake_waiter(queue: &Folder, ticket: Ticket) -> Result<Option<Waiter>> {
    // What we cannot remove is passed over at the cost of one call.
    if !queue.was_touched_lately(&ticket.file()) && !queue.may_remove(ticket.user) {
        return Ok(None);
    }
    Ok(waiter(queue, ticket)?.filter(|waiter| !waiter.is_suspended))
}

/// Groups `tickets`. `us` is taken as given, whether or not it has been filed yet.
pub fn lines(queue: &Folder, tickets: &[Ticket], us: Option<&Waiter>, reach: Reach) -> Result<Vec<Line>> {
    let is_left_out =
        |ticket: &Ticket, us: &Ticket| ticket.id == us.id || (reach == Reach::UpToUs && us.precedes(ticket));
    let mut ordered: Vec<Ticket> =
        tickets.iter().copied().filter(|ticket| us.is_none_or(|us| !is_left_out(ticket, &us.ticket))).collect();
    if let Some(us) = us {
        ordered.insert(ordered.partition_point(|ticket| *ticket < us.ticket), us.ticket);
    }
    let mut lines: Vec<Line> = Vec::new();
    let mut positions: HashMap<(u32, u32, u64), usize> = HashMap::new();
    for ticket in ordered {
        let key = (ticket.user, ticket.scope, ticket.class);
        if let Some(&line) = positions.get(&key) {
            lines[line].tickets.push(ticket);
            continue;
        }
        let head = match us.filter(|us| us.ticket == ticket) {
            Some(us) => Some(us.clone()),
            None => awake_waiter(queue, ticket)?,
        };
        if let Some(head) = head {
            positions.insert(key, lines.len());
            lines.push(Line { head, tickets: vec![ticket] });
        }
    }
    Ok(lines)
}
