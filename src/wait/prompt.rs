//! Wakes the waiters whose turn has come, and passes over those that do not take it.

use super::look::Look;
use crate::error::Result;
use crate::grant::Id;
use crate::ledger::wake::{self, Wake};
use crate::policy::deference::Deference;
use crate::units::Moment;

#[derive(Default)]
pub struct Prompter {
    deference: Deference,
    woken: Vec<Id>,
}

impl Prompter {
    /// Returns when to look again for their sake.
    ///
    /// `was_prompted` says that the look was only another waiter's doing. Two that each think it is
    /// the other's turn must not wake each other for ever.
    pub fn prompt(&mut self, look: &Look, was_prompted: bool) -> Result<Moment> {
        let expectations = self.deference.update(look.input(), &look.plan, look.us)?;
        if !was_prompted || expectations.wake != self.woken {
            expectations.wake.iter().for_each(|&waiter| _ = wake::send(waiter, Wake::YourTurn));
        }
        self.woken = expectations.wake;
        expectations.pass_over.iter().try_for_each(|&waiter| look.ledger.pass_over(waiter))?;
        Ok(if expectations.pass_over.is_empty() { expectations.next_due } else { Moment::now() })
    }
}
