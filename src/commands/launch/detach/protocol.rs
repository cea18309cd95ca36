//! What the three processes of `--detach` say to each other.

use serde::{Deserialize, Serialize};

use crate::history::JobRecord;

/// From the job's process to its parent.
#[derive(Serialize, Deserialize)]
pub enum Step {
    Queued,
    Starting(Box<JobRecord>),
}

/// From the parent to the process that the user waits for.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    Queued,
    Started,
    /// With this exit status. The reason has been written to stderr.
    Refused(i32),
}
