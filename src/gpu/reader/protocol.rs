//! What the driver's reader and its clients say to each other.

use serde::{Deserialize, Serialize};

use crate::gpu::Snapshot;
use crate::gpu::nvidia::nvml::{DriverFailure, Extras, Surroundings};
use crate::grant::Uuid;
use crate::units::{Mib, Moment};

/// The range of free memory on one GPU within which nothing changes for the waiter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub gpu: Uuid,
    pub below: Mib,
    pub above: Mib,
}

#[derive(Serialize, Deserialize)]
pub enum ReaderRequest {
    Snapshot {
        extras: Extras,
        surroundings: Surroundings,
    },
    Watch(Vec<Watch>),
    /// NVML has failed and may work again only in a new process, or is in the way of a reset.
    Quit,
    /// Leave this process and its driver to the successor that it was started with.
    HandOver,
}

#[derive(Serialize, Deserialize)]
pub enum ReaderReply {
    /// The first message to every client.
    Ready,
    Failed(DriverFailure),
    Snapshot(Snapshot, Moment),
    Changed,
}
