//! Our entry in the queue: the record, the signs of life, and who is ahead of us.
//!
//! Within a scope only the first waiter, the lead, watches the driver. It plans for everyone and
//! wakes whoever has to act. The next few keep the driver open so as to start at once, and the rest
//! sleep without it.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::error::Result;
use crate::gpu::Snapshot;
use crate::grant::{Id, Uuid};
use crate::ledger::format::{FORMAT, Label, Ticket, WaiterRecord};
use crate::ledger::wake::{Wake, WakeSocket};
use crate::ledger::{Ledger, OwnedRecord, Waiter};
use crate::request::WaitOptions;
use crate::sys::process::{boot_id, namespace};
use crate::sys::user::our_uid;
use crate::units::Moment;

/// How many of a scope's waiters keep the driver open, beyond one for each GPU.
const SPARE: usize = 3;
const LONGEST_FRONT: usize = 12;

/// The same in every process of one build.
fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// The nearest waiters ahead of us in our scope that are awake, nearest first.
pub struct Standing {
    pub ahead: Vec<Waiter>,
    /// How many of our scope's tickets precede ours.
    pub backlog: usize,
    front: usize,
}

impl Standing {
    pub fn is_lead(&self) -> bool {
        self.ahead.is_empty()
    }

    pub fn is_in_front(&self) -> bool {
        self.ahead.len() < self.front
    }
}

pub struct QueueEntry {
    pub waiter: Waiter,
    filed: Option<(OwnedRecord, Ticket, WaiterRecord)>,
    socket: Option<WakeSocket>,
    stable_for: Duration,
    /// What sets our scope apart, other than the GPUs that we see.
    setting: u64,
    front: usize,
}

impl QueueEntry {
    pub fn new(options: &WaitOptions, label: Label, arrived: Moment) -> Self {
        let id = Id::random();
        let socket = WakeSocket::bind(id);
        // Without a socket nobody can wake us, so we form a scope of our own and lead it.
        let loner = socket.is_none().then_some(id);
        // A lead reads the load only if it needs it, and looks no more often than its own interval.
        let habits = (options.request.max_util.is_some(), options.interval);
        let setting =
            digest((env!("CARGO_PKG_VERSION"), boot_id(), ["pid", "net", "mnt"].map(namespace), habits, loner));
        let record = WaiterRecord {
            format: FORMAT,
            boot: boot_id().to_owned(),
            label,
            request: Some(options.request.clone()),
            ..WaiterRecord::default()
        };
        let ticket = Ticket { arrived, id, user: our_uid(), scope: 0, class: 0 };
        Self {
            waiter: Waiter { ticket, pid: Some(std::process::id()), record, is_suspended: false },
            filed: None,
            socket,
            stable_for: options.stable_for,
            setting,
            front: SPARE,
        }
    }

    pub fn id(&self) -> Id {
        self.waiter.ticket.id
    }

    /// One who has gathered GPUs is like nobody else, and so heads a line of its own.
    pub fn ask_for(&mut self, snapshot: &Snapshot, allowed: Vec<Uuid>, parent: Option<Id>, has_gathered: bool) {
        let Waiter { ticket, record, .. } = &mut self.waiter;
        self.front = (snapshot.gpus.len() + SPARE).min(LONGEST_FRONT);
        ticket.scope = digest((self.setting, snapshot.gpus.iter().map(|gpu| &gpu.uuid).collect::<Vec<_>>())) as u32;
        ticket.class = digest((&record.request, &allowed, parent, self.stable_for, has_gathered.then_some(ticket.id)));
        (record.allowed, record.parent) = (allowed, parent);
    }

    pub fn has_waited(&self) -> bool {
        self.filed.is_some()
    }

    pub fn is_filed(&self) -> bool {
        self.filed.as_ref().is_some_and(|(own, ..)| own.is_filed())
    }

    /// Brings our record up to date. Returns whether others could not see us until now.
    pub fn file(&mut self, ledger: &Ledger) -> Result<bool> {
        let was_filed = self.is_filed();
        let is_current = self
            .filed
            .as_ref()
            .is_some_and(|(_, ticket, record)| (ticket, record) == (&self.waiter.ticket, &self.waiter.record));
        if !(was_filed && is_current)
            && let Some(own) = ledger.enqueue(&self.waiter)?
        {
            self.filed = Some((own, self.waiter.ticket, self.waiter.record.clone()));
        }
        Ok(!was_filed)
    }

    pub fn touch(&self) {
        self.filed.iter().for_each(|(own, ..)| own.touch());
    }

    pub fn standing(&self, ledger: &Ledger, tickets: &[Ticket]) -> Result<Standing> {
        let us = self.waiter.ticket;
        let earlier =
            || tickets.iter().filter(|ticket| ticket.shares_scope(&us) && ticket.id != us.id && **ticket < us);
        let ahead = earlier()
            .rev()
            .filter_map(|&ticket| ledger.awake_waiter(ticket).transpose())
            .take(self.front)
            .collect::<Result<_>>()?;
        Ok(Standing { ahead, backlog: earlier().count(), front: self.front })
    }

    pub fn wake_socket(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(WakeSocket::as_fd)
    }

    pub fn receive(&self) -> Option<Wake> {
        self.socket.as_ref()?.receive()
    }

    pub fn wake(&self, waiter: Id, wake: Wake) -> bool {
        self.socket.as_ref().is_some_and(|socket| socket.send(waiter, wake))
    }

    /// Tells every scope's lead, and the front of our own, that the ledger has changed.
    pub fn announce(&self, tickets: &[Ticket]) {
        /// Where this many in a row do not answer, they are dead or in another network namespace.
        const SILENT: usize = 16;
        let us = self.waiter.ticket;
        let mut tally: HashMap<(u32, u32), (usize, usize)> = HashMap::new();
        for ticket in tickets.iter().filter(|ticket| ticket.id != us.id) {
            let (answered, silent) = tally.entry((ticket.user, ticket.scope)).or_default();
            if *answered < if ticket.shares_scope(&us) { self.front } else { 1 } && *silent < SILENT {
                *if self.wake(ticket.id, Wake::QueueChanged) { answered } else { silent } += 1;
            }
        }
    }

    pub fn leave(&mut self) {
        self.filed = None;
    }
}
