//! The main process's end of a keeper.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use super::description::JobDescription;
use super::protocol::{GuardOrder, HoldPurpose, HoldTarget, KeeperReply, KeeperRequest, TITLE};
use super::server;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::nvidia::mps;
use crate::grant::{Id, Uuid};
use crate::sys::channel::{Ending, Reply};
use crate::sys::helper::Helper;
use crate::sys::process::Identity;
use crate::sys::signals::Signals;
use crate::units::Moment;

/// How long a keeper gets for a step of the hand-over.
const PATIENCE: Duration = Duration::from_secs(30);

/// Dropping this returns all that the keeper holds.
pub struct KeeperHandle {
    helper: Helper,
    devices: Option<Vec<String>>,
}

impl KeeperHandle {
    /// With `joins_mps`, it is a client of the MPS daemon if there is one.
    pub fn start(gpus: &[Uuid], ledger: &Path, joins_mps: bool) -> Result<Self> {
        let serve = |channel| {
            if !joins_mps {
                mps::bypass();
            }
            server::serve(channel, gpus, ledger)
        };
        Ok(Self { helper: Helper::start_orphan(TITLE, serve)?, devices: None })
    }

    /// Waits for CUDA to start.
    pub fn ready(&mut self, signals: &Signals, until: Moment, on_slow: &dyn Fn()) -> Result<()> {
        if self.devices.is_none() {
            match self.receive_reply(signals, until, on_slow)? {
                Ok(KeeperReply::Ready(devices)) => self.devices = Some(devices),
                other => {
                    return Err(cannot_hold(&format!("its keeper {}", other.err().unwrap_or(Ending::Unexplained))));
                }
            }
        }
        Ok(())
    }

    pub fn reaches(&self, gpu: &Uuid) -> bool {
        self.devices.as_ref().is_some_and(|devices| devices.contains(&gpu.digits()))
    }

    /// `false` if a rival got there first. The keeper then holds nothing.
    pub fn take(
        &mut self,
        claim: Id,
        targets: Vec<HoldTarget>,
        signals: &Signals,
        until: Moment,
        on_slow: &dyn Fn(),
    ) -> Result<bool> {
        self.ready(signals, until, on_slow)?;
        self.helper.channel.send(&KeeperRequest::Take { claim, targets });
        match self.receive_reply(signals, until, on_slow)? {
            Err(ending @ Ending::Panicked(_)) => Err(cannot_hold(&format!("its keeper {ending}"))),
            reply => Ok(matches!(reply, Ok(KeeperReply::Taken(true)))),
        }
    }

    pub fn ping(&self) {
        self.helper.channel.send(&KeeperRequest::Ping);
    }

    /// It was at work, and is gone. One that never started has a report that `ready` must read.
    pub fn has_given_up(&self) -> bool {
        self.devices.is_some() && self.helper.has_ended()
    }

    /// Returns the path of the guard's library, or why there is none.
    pub fn open_guard(&mut self, order: GuardOrder, signals: &Signals) -> Result<std::result::Result<String, String>> {
        self.helper.channel.send(&KeeperRequest::OpenGuard(order));
        Ok(match self.receive_reply(signals, Moment::after(PATIENCE), &|| {})? {
            Ok(KeeperReply::GuardOpened(library)) => library,
            other => Err(format!("its keeper {}", other.err().unwrap_or(Ending::Unexplained))),
        })
    }

    /// Has the keeper keep the memory for as long as this process lives. If it is gone, returns how it ended.
    pub fn keep(&mut self, purpose: HoldPurpose, signals: &Signals) -> Result<Option<Ending>> {
        self.helper.channel.send(&KeeperRequest::Keep { holder: Identity::of(std::process::id()), purpose });
        Ok(self.receive_reply(signals, Moment::after(PATIENCE), &|| {})?.err())
    }

    /// How a keeper that keeps memory has ended, if it has.
    pub fn ending(&mut self, signals: &Signals) -> Result<Option<Ending>> {
        if self.helper.has_ended() { Ok(self.receive_reply(signals, Moment(0), &|| {})?.err()) } else { Ok(None) }
    }

    /// Leaves the keeper to stay with the job.
    pub fn confirm(mut self, description: &JobDescription) {
        self.helper.channel.send(description);
        self.helper.let_go();
    }

    fn receive_reply(
        &mut self,
        signals: &Signals,
        until: Moment,
        on_slow: &dyn Fn(),
    ) -> Result<std::result::Result<KeeperReply, Ending>> {
        match self.helper.channel.receive_slowly(signals, until, on_slow)? {
            Reply::Got(KeeperReply::Failed(cause)) => Err(cannot_hold(&cause)),
            Reply::Got(reply) => Ok(Ok(reply)),
            Reply::Gone(ending) => Ok(Err(ending)),
            Reply::Late => Err(no_answer()),
        }
    }
}

/// Readable once a keeper that keeps memory has ended.
impl AsFd for KeeperHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.helper.channel.as_fd()
    }
}

fn cannot_hold(cause: &str) -> Error {
    Error::failed(format!("cannot hold memory: {cause}"))
        .hint("`gpurun doctor` checks libcuda; a launch without a hold does not need it")
}

pub fn no_answer() -> Error {
    Error::new(ErrorKind::GaveUp, "gave up waiting for CUDA to answer")
}
