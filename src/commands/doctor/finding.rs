//! What one of the checks has found, short of a failure.

use crate::error::{Error, Result};

pub enum Finding {
    Fine(String),
    /// A launch still works.
    Warning(Error),
}

pub fn warning(message: String, hint: &str) -> Result<Finding> {
    Ok(Finding::Warning(Error::failed(message).hint(hint)))
}
