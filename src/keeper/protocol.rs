//! What a keeper and the process that started it say to each other.

use std::ffi::CStr;

use serde::{Deserialize, Serialize};

use crate::grant::{Id, Uuid};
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

#[derive(Serialize, Deserialize)]
pub enum KeeperRequest {
    /// `targets` are in the order of the claim's shares.
    Take {
        claim: Id,
        targets: Vec<HoldTarget>,
    },
    Ping,
    Guard {
        holder: Identity,
        purpose: HoldPurpose,
    },
}

#[derive(Serialize, Deserialize)]
pub enum KeeperReply {
    /// With the digits of the UUIDs that CUDA sees.
    Ready(Vec<String>),
    Taken(bool),
    Guarding,
    Failed(String),
}
