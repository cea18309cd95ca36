//! Commands that will not run as their user means them to, known by their words alone.
//!
//! A warning quotes only names from the tables here, so none of its text needs escaping. Where the words leave
//! doubt, as inside `sh -c`, there is no warning.

mod lost_choice;
mod ranks;

use std::ffi::OsString;

use self::lost_choice::Asked;
use self::ranks::Ranks;
pub use self::ranks::launched_by;
use super::words::Invocation;
use crate::request::{Count, WaitOptions};

pub struct Warnings {
    /// What is certain already, so that nobody waits for hours to learn it.
    pub before_wait: Option<String>,
    /// Left for the grant to decide.
    ranks: Option<Ranks>,
}

impl Warnings {
    pub fn about(command: &[OsString], options: &WaitOptions) -> Self {
        let text: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
        let words: Vec<&str> = text.iter().map(|word| &**word).collect();
        let invocation = Invocation::behind_wrappers(&words);
        let (ranks, count) = (Ranks::of(invocation), options.request.count);
        if let Count::Between(_, most) = count
            && let Some(warning) = ranks.and_then(|ranks| ranks.warning(most))
        {
            return Self { before_wait: Some(warning), ranks: None };
        }
        let asked = Asked { all_gpus: count == Count::All, named_gpus: !options.filter.only.is_empty() };
        Self { before_wait: lost_choice::warning(invocation, asked), ranks }
    }

    pub fn once_granted(&self, gpus: usize) -> Option<String> {
        self.ranks?.warning(gpus)
    }
}
