//! Tells the ledger what the guard has in force, which is what it has on every one of the job's GPUs.

use std::sync::Mutex;

use crate::keeper::protocol::GuardOrder;
use crate::ledger::keeper_locks::KeeperLocks;
use crate::request::HoldMode;

#[derive(Clone, Copy, PartialEq)]
pub struct Protections {
    pub floor: bool,
    pub cap: bool,
}

pub struct InForce {
    pub locks: KeeperLocks,
    ordered: Protections,
    by_share: Mutex<Vec<Protections>>,
}

impl InForce {
    pub fn new(locks: KeeperLocks, order: &GuardOrder) -> Self {
        let ordered = Protections { floor: order.hold == Some(HoldMode::UntilExit), cap: order.is_capped };
        let by_share = Mutex::new(vec![Protections { floor: false, cap: false }; order.shares.len()]);
        Self { locks, ordered, by_share }
    }

    /// `possible` is what could be in force on that share, had it been ordered.
    pub fn report(&self, share: usize, possible: Protections) {
        let Ok(mut by_share) = self.by_share.lock() else { return };
        if std::mem::replace(&mut by_share[share], possible) != possible {
            self.locks.set_floor(self.ordered.floor && by_share.iter().all(|it| it.floor));
            self.locks.set_cap(self.ordered.cap && by_share.iter().all(|it| it.cap));
        }
    }
}
