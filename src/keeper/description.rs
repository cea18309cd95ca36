//! What a launch tells its keeper last, before the exec.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobDescription {}
