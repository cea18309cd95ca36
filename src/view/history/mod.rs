//! Our user's own jobs, from the state folder. Nothing in a record is shown unescaped.

mod job;
mod list;

pub use self::job::{SHORT_ID, in_full, json, origin, outcome, refusal, title};
pub use self::list::{failures, page, progress, room};
