//! The main process's end of a keeper.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::protocol::{
    FAREWELL, GuardOrder, HoldPurpose, HoldTarget, JobDescription, KeeperReply, KeeperRequest, TITLE,
};
use super::server;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::reader::Reader;
use crate::grant::{Id, Uuid};
use crate::ledger::format::ClaimRecord;
use crate::sys::channel::{Channel, Ending, Reply};
use crate::sys::helper::Helper;
use crate::sys::process::Identity;
use crate::sys::signals::Signals;
use crate::units::Moment;

/// How long a keeper gets for a step of the hand-over.
const PATIENCE: Duration = Duration::from_secs(30);

/// A job that holds nothing starts without a keeper that takes longer than this to answer.
const VOUCHING: Duration = Duration::from_secs(2);

/// Dropping this ends the keeper, which returns all that it holds, unless it has been left with its job.
pub struct Keeper {
    helper: Helper,
    is_parent: bool,
    has_cuda: bool,
    /// What CUDA sees, once it has started.
    devices: Option<Vec<String>>,
    is_assigned: bool,
    is_vouching: bool,
}

impl Keeper {
    pub fn start() -> Result<Self> {
        Helper::start_orphan(TITLE, |channel| server::serve(channel, None)).map(Self::new)
    }

    /// A launch's own reader has NVML open already, and saves two forks.
    pub fn from_reader(reader: Reader) -> Option<Self> {
        reader.hand_over().map(Self::new)
    }

    /// The one that has started this process.
    pub fn parent(channel: Channel) -> Self {
        Self { is_parent: true, ..Self::new(Helper::at(channel)) }
    }

    fn new(helper: Helper) -> Self {
        Self { helper, is_parent: false, has_cuda: false, devices: None, is_assigned: false, is_vouching: false }
    }

    /// Has it start NVML now, which its guard would otherwise have to wait for.
    pub fn open_driver(&self) {
        self.helper.channel.send(&KeeperRequest::OpenDriver);
    }

    /// Has it start CUDA, unless it has been told to.
    pub fn open_cuda(&mut self, gpus: &[Uuid], joins_mps: bool) {
        if !std::mem::replace(&mut self.has_cuda, true) {
            self.helper.channel.send(&KeeperRequest::OpenCuda { gpus: gpus.to_vec(), joins_mps });
        }
    }

    pub fn holds_memory(&self) -> bool {
        self.has_cuda
    }

    /// Tells it which job to stay with, unless it knows.
    pub fn assign(&mut self, claim: Id, record: &ClaimRecord) {
        let gpus = record.gpus.iter().map(|share| share.uuid.clone()).collect();
        if let Some(command) = record.holder.filter(|_| !std::mem::replace(&mut self.is_assigned, true)) {
            self.helper.channel.send(&KeeperRequest::Assign { claim, command, gpus });
        }
    }

    /// Leaves it with a pick, for as long as that lasts.
    pub fn vouch(mut self, claim: Id, record: &ClaimRecord, signals: &Signals) -> Result<()> {
        self.helper.channel.send(&KeeperRequest::Vouch { claim, record: Box::new(record.clone()) });
        self.helper.let_go();
        self.helper.channel.receive::<KeeperReply>(signals, Moment::after(PATIENCE)).map(drop)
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

    /// It is gone. One whose CUDA never started has a report that `ready` must read.
    pub fn has_given_up(&self) -> bool {
        self.has_cuda == self.devices.is_some() && self.helper.has_ended()
    }

    /// Returns the path of the guard's library, or why there is none.
    pub fn open_guard(&mut self, order: GuardOrder, signals: &Signals) -> Result<std::result::Result<String, String>> {
        self.helper.channel.send(&KeeperRequest::OpenGuard(order));
        Ok(match self.receive_reply(signals, Moment::after(PATIENCE), &|| {}) {
            Ok(Ok(KeeperReply::GuardOpened(library))) => library,
            Ok(other) => Err(format!("its keeper {}", other.err().unwrap_or(Ending::Unexplained))),
            Err(error) if error.kind == ErrorKind::GaveUp => Err("its keeper does not answer".to_owned()),
            Err(error) => return Err(error),
        })
    }

    /// Has the keeper keep the memory for as long as this process lives. If it is gone, returns how it ended.
    pub fn keep(&mut self, purpose: HoldPurpose, signals: &Signals) -> Result<Option<Ending>> {
        self.helper.channel.send(&KeeperRequest::Keep { holder: Identity::of(std::process::id()), purpose });
        Ok(self.receive_reply(signals, Moment::after(PATIENCE), &|| {})?.err())
    }

    /// Has the keepers of a reservation end, and waits a moment for them to.
    pub fn dismiss(keepers: Vec<&mut Self>) {
        keepers.iter().for_each(|keeper| keeper.helper.channel.send(&KeeperRequest::End));
        let until = Moment::after(FAREWELL);
        keepers.into_iter().for_each(|keeper| drop(keeper.helper.channel.listen::<KeeperReply>(until)));
    }

    /// How a keeper that keeps memory has ended, if it has.
    pub fn ending(&mut self, signals: &Signals) -> Result<Option<Ending>> {
        if self.helper.has_ended() { Ok(self.receive_reply(signals, Moment(0), &|| {})?.err()) } else { Ok(None) }
    }

    /// The last thing before the exec. The command may end at once, so this waits until the keeper vouches for the
    /// claim. It fails where a job that starts could not be recorded by its parent.
    pub fn begin(mut self, description: JobDescription, signals: &Signals) -> Result<()> {
        self.helper.channel.send(&KeeperRequest::Begin(Box::new(description)));
        if self.is_parent {
            return match self.receive_reply(signals, Moment::NEVER, &|| {})? {
                Ok(_) => Ok(()),
                Err(ending) => Err(Error::new(ErrorKind::KeeperGone, format!("its keeper {ending}"))),
            };
        }
        let until = Moment::after(VOUCHING);
        if self.is_vouching || matches!(self.helper.channel.receive(signals, until)?, Reply::Got(KeeperReply::Vouching))
        {
            self.helper.let_go();
        }
        Ok(())
    }

    fn receive_reply(
        &mut self,
        signals: &Signals,
        until: Moment,
        on_slow: &dyn Fn(),
    ) -> Result<std::result::Result<KeeperReply, Ending>> {
        match self.helper.channel.receive_slowly(signals, until, on_slow)? {
            Reply::Got(KeeperReply::Failed(cause)) => Err(cannot_hold(&cause)),
            Reply::Got(KeeperReply::Vouching) => {
                self.is_vouching = true;
                self.receive_reply(signals, until, on_slow)
            }
            Reply::Got(reply) => Ok(Ok(reply)),
            Reply::Gone(ending) => Ok(Err(ending)),
            Reply::Late => Err(no_answer()),
        }
    }
}

/// Readable once a keeper that keeps memory has ended.
impl AsFd for Keeper {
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
