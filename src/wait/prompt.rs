//! Wakes the waiters whose turn has come, and passes over those that do not take it.

use super::look::Look;
use crate::error::Result;
use crate::grant::Id;
use crate::ledger::wake::{self, Wake};
use crate::policy::deference::Deference;
use crate::units::Moment;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waking {
    /// A follower only keeps time. If each that is woken too early woke the others, none would rest.
    Nobody,
    /// For a look that was another watcher's doing. Two that each think it is the other's turn must
    /// not wake each other for ever.
    IfChanged,
    All,
}

#[derive(Default)]
pub struct Prompter {
    deference: Deference,
    woken: Vec<Id>,
}

impl Prompter {
    /// Returns when to look again for their sake.
    pub fn prompt(&mut self, look: &Look, waking: Waking) -> Result<Moment> {
        let expectations = self.deference.update(look.input(), &look.plan, look.us)?;
        if waking == Waking::All || (waking == Waking::IfChanged && expectations.wake != self.woken) {
            expectations.wake.iter().for_each(|&waiter| _ = wake::send(waiter, Wake::YourTurn));
        }
        self.woken = expectations.wake;
        expectations.pass_over.iter().try_for_each(|&waiter| look.ledger.pass_over(waiter))?;
        Ok(if expectations.pass_over.is_empty() { expectations.next_due } else { Moment::now() })
    }
}
