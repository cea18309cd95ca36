//! What every part of a wait reads, and none of them owns.

use std::path::Path;

use super::report::Progress;
use super::spec::ClaimSpec;
use crate::sys::signals::Signals;
use crate::view::reporter::Reporter;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub spec: &'a ClaimSpec<'a>,
    pub signals: &'a Signals,
    pub reporter: &'a Reporter,
    pub progress: &'a Progress<'a>,
    pub ledger_path: &'a Path,
}
