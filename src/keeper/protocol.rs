//! What a keeper and the process that started it say to each other.

use std::ffi::CStr;

use serde::{Deserialize, Serialize};

use crate::grant::{Id, Uuid};
use crate::ledger::format::Share;
use crate::request::HoldMode;
use crate::sys::process::Identity;
use crate::units::{Mib, Moment};

pub const TITLE: &CStr = c"gpurun-keeper";

/// What to hold on one of a claim's GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HoldTarget {
    pub gpu: Uuid,
    pub amount: Mib,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum HoldPurpose {
    Job(HoldMode),
    Reservation { until: Moment, keep_warm: bool },
}

/// What the guard is to do for a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GuardOrder {
    pub claim: Id,
    /// The PID of the job's command.
    pub command: u32,
    pub shares: Vec<Share>,
    pub hold: Option<HoldMode>,
    pub is_capped: bool,
}

#[derive(Serialize, Deserialize)]
pub enum KeeperRequest {
    /// `targets` are in the order of the claim's shares.
    Take {
        claim: Id,
        targets: Vec<HoldTarget>,
    },
    Ping,
    /// Comes before `Keep`.
    OpenGuard(GuardOrder),
    Keep {
        holder: Identity,
        purpose: HoldPurpose,
    },
}

#[derive(Serialize, Deserialize)]
pub enum KeeperReply {
    /// With the digits of the UUIDs that CUDA sees.
    Ready(Vec<String>),
    Taken(bool),
    /// With the path of the library, or why there is none.
    GuardOpened(Result<String, String>),
    Keeping,
    Failed(String),
}
