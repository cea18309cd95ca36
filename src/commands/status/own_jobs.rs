//! What `status` learns from its user's state folder, which the shared ledger never has.

use serde_json::Value;

use crate::error::Result;
use crate::grant::Id;
use crate::request::JobName;
use crate::view::table::Canvas;

/// Whether `job` stands for the job of our user that has this id, PID and name.
pub fn is_meant(job: &JobName, id: Id, pid: Option<u32>, name: &str) -> bool {
    job.0 == id.to_string() || pid.is_some_and(|pid| job.0 == pid.to_string()) || job.0 == name
}

/// The value of `history` in the JSON.
pub fn history_json(_job: Option<&JobName>) -> Result<Value> {
    todo!()
}

/// The whole page of `status --history`.
pub fn history_page(_job: Option<&JobName>, _canvas: Canvas) -> Result<String> {
    todo!()
}

/// Labelled facts about a job that waits or runs, such as its command, folder and log. They are escaped.
pub fn details(_job: Id) -> Vec<(&'static str, String)> {
    Vec::new()
}

/// The jobs that `job` stands for among those that have ended, in full. `None` if there are none.
pub fn ended_in_full(_job: &JobName, _canvas: Canvas) -> Result<Option<String>> {
    Ok(None)
}
