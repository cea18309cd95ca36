//! What the ranks of one job tell each other. One of them, the leader, queues for all.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::gpu::Snapshot;
use crate::grant::Id;
use crate::ledger::format::ClaimRecord;
use crate::sys::channel::{Channel, Reply};
use crate::sys::signals::Signals;
use crate::units::{Mib, Moment};
use crate::view::reporter::Reporter;

/// Ranks usually hear from each other at once. After this long they say what they wait for.
pub const SILENCE: Duration = Duration::from_secs(1);

/// A rank's first message to the leader.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hello {
    pub rank: usize,
    pub arrived: Moment,
    /// Equal for ranks that ask for the same, of the same GPUs.
    pub request: u64,
}

/// The leader's answer.
#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Granted(Box<Part>),
    GaveUp { message: String, hint: Option<String> },
    GoAlone,
}

/// One rank's part of the group's claim.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub group: Id,
    /// The group's record, with this rank's shares alone.
    pub record: ClaimRecord,
    /// For each share, what the rank's keeper is to hold.
    pub to_hold: Vec<Mib>,
    pub usable: usize,
    pub snapshot: Snapshot,
    pub waited: Option<Duration>,
}

/// From a rank: it has a claim of its own now, and its keeper is ready.
#[derive(Serialize, Deserialize)]
pub struct Claimed;

/// From the leader: the group's claim is gone, and what it held is free.
#[derive(Serialize, Deserialize)]
pub struct Start;

/// Waits for a message. If that takes a while, says that we wait for `awaited`.
pub fn receive<T: DeserializeOwned>(
    channel: &mut Channel,
    until: Moment,
    awaited: &str,
    signals: &Signals,
    reporter: &Reporter,
) -> Result<Reply<T>> {
    match channel.receive(signals, until.min(Moment::after(SILENCE)))? {
        Reply::Late if !until.has_passed() => reporter.say(&format!("waiting for {awaited}")),
        reply => return Ok(reply),
    }
    channel.receive(signals, until)
}
