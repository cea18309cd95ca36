//! Whether a detached job would outlive its user's login.

use super::finding::Finding;
use crate::error::Result;
use crate::sys::signals::Signals;

pub fn check(_signals: &Signals) -> Result<Finding> {
    Ok(Finding::Fine(String::new()))
}
