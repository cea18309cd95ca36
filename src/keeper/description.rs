//! What a launch tells its keeper last, before the exec.

use serde::{Deserialize, Serialize};

use crate::history::{JobRecord, OsText};
use crate::units::Moment;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobDescription {
    pub job: JobRecord,
    pub ledger: OsText,
    /// When `--max-time` runs out.
    pub stops_at: Option<Moment>,
    pub notify: Option<OsText>,
    pub keeps_history: bool,
    /// The keeper holds memory, which only its exit is sure to give back.
    pub holds_memory: bool,
    /// The job's claim is raised when it outgrows it.
    pub may_grow: bool,
}
