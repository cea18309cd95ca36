//! Reads the queue. Its names are enough to put it in order, so a record is opened only when its turn comes.

use std::collections::HashSet;

use super::folder::{Entry, Folder, leads_to};
use super::format::{PassedOver, Ticket, WaiterRecord};
use crate::error::Result;
use crate::grant::Id;
use crate::sys::lock::{self, FIRST_BYTE, Holder};
use crate::timing::PASSED_OVER_FOR;
use crate::units::Moment;

#[derive(Clone, Debug)]
pub struct Waiter {
    pub ticket: Ticket,
    /// As numbered here.
    pub pid: Option<u32>,
    pub record: WaiterRecord,
    pub is_suspended: bool,
}

impl Waiter {
    /// When it began to wait. Under `--first` and `--after` that is not its arrival in the order of turns.
    pub fn launched(&self) -> Moment {
        self.record.launched.unwrap_or(self.ticket.arrived)
    }
}

/// Every ticket in order of arrival, dead ones too, and the waiters that are being passed over.
pub fn list(queue: &Folder) -> Result<(Vec<Ticket>, HashSet<Id>)> {
    let mut notes = Vec::new();
    let mut tickets = queue.list(|name| {
        notes.extend(PassedOver::parse(name));
        Ticket::parse(name)
    })?;
    tickets.sort_unstable();
    // A note that would last longer than any should is from before a reboot.
    let valid = Moment::now()..=Moment::after(PASSED_OVER_FOR);
    notes.extract_if(.., |note| !valid.contains(&note.until)).for_each(|note| queue.remove(&note.file()));
    Ok((tickets, notes.iter().map(|note| note.waiter).collect()))
}

pub fn pass_over(queue: &Folder, waiter: Id) -> Result<()> {
    queue.create_empty(&PassedOver { waiter, until: Moment::after(PASSED_OVER_FOR) }.file())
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

/// No lock outlasts a boot, so the record's boot id says nothing more.
fn living(ticket: Ticket, entry: &Entry, locker: Holder) -> Option<Waiter> {
    let record = entry.record::<WaiterRecord>().filter(|_| entry.may_be_owned_by(ticket.user))?;
    Some(Waiter { ticket, pid: locker.pid, record: record.after_reading(), is_suspended: !entry.was_touched_lately() })
}

pub fn awake_waiter(queue: &Folder, ticket: Ticket) -> Result<Option<Waiter>> {
    // What we cannot remove is passed over at the cost of one call.
    if !queue.was_touched_lately(&ticket.file()) && !queue.may_remove(ticket.user) {
        return Ok(None);
    }
    Ok(waiter(queue, ticket)?.filter(|waiter| !waiter.is_suspended))
}
