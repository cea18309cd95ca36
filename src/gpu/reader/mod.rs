//! The way to the driver: a helper process that has NVML open.

mod pace;
mod protocol;
mod server;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

pub use self::protocol::Watch;
use self::protocol::{ReaderReply, ReaderRequest};
pub use self::server::Successor;
use super::nvidia::mps::Daemon;
use super::nvidia::nvml::{DriverFailure, Extras, Surroundings};
use super::{Gpu, Snapshot, slurm, visible};
use crate::error::{Error, Result};
use crate::settings;
use crate::sys::channel::{Ending, Reply};
use crate::sys::helper::{self, Helper};
use crate::sys::role;
use crate::sys::signals::Signals;
use crate::units::Moment;

/// The task of a reader that is started anew.
pub const TASK: &str = "read";

pub fn serve_anew() -> Result<()> {
    helper::work_on(role::link()?.into(), |channel| server::serve(channel, None))
}

pub enum Answer<T> {
    Got(T),
    Failed(DriverFailure),
    Late,
}

pub struct Reader {
    helper: Helper,
    has_successor: bool,
}

/// An administrator cannot reset a GPU while any process has NVML open. So while this holds, whoever looks again and
/// again starts a reader for each snapshot.
pub fn must_make_way(snapshot: &Snapshot) -> bool {
    let settings = settings::read().unwrap_or_default();
    let is_drained = |gpu: &Gpu| visible::names(&settings.drain, gpu) && gpu.listed().is_empty();
    snapshot.awaits_reset() || settings.expect_reset() || snapshot.gpus.iter().any(is_drained)
}

impl Reader {
    pub fn start() -> Result<Self> {
        Self::start_for(None)
    }

    /// For a process that has much memory, of which a fork would keep a copy.
    pub fn start_anew() -> Result<Self> {
        let (channel, mut command) = role::with_channel(helper::TITLE, TASK).map_err(helper::cannot_start)?;
        let child = command.spawn().map_err(helper::cannot_start)?;
        Ok(Self { helper: Helper::of_child(child, channel), has_successor: false })
    }

    /// Starts a reader whose process `successor` can take over.
    pub fn start_for(successor: Option<Successor>) -> Result<Self> {
        let helper = Helper::start(helper::TITLE, |channel| server::serve(channel, successor))?;
        Ok(Self { helper, has_successor: successor.is_some() })
    }

    /// Leaves the process to its successor, if it has one and may outlast an exec.
    pub fn hand_over(self) -> Option<Helper> {
        let can_stay = self.has_successor && !self.helper.is_child();
        can_stay.then_some(self.helper).inspect(|helper| helper.channel.send(&ReaderRequest::HandOver))
    }

    /// Asks for a snapshot, which `collect` returns with the moment at which it was complete.
    pub fn order(&self, extras: Extras) {
        let surroundings = Surroundings { mps_daemon: Daemon::find(), needs_minors: slurm::has_allocation() };
        self.helper.channel.post(&ReaderRequest::Snapshot { extras, surroundings });
    }

    pub fn collect(&mut self, signals: &Signals, until: Moment) -> Result<Answer<(Snapshot, Moment)>> {
        loop {
            return Ok(match self.helper.channel.receive(signals, until)? {
                Reply::Got(ReaderReply::Snapshot(snapshot, taken)) => Answer::Got((snapshot, taken)),
                Reply::Got(ReaderReply::Failed(failure)) => Answer::Failed(failure),
                Reply::Got(ReaderReply::Changed) => continue,
                Reply::Late => Answer::Late,
                Reply::Gone(ending @ Ending::Panicked(_)) => {
                    return Err(Error::failed(format!("the driver's reader {ending}")));
                }
                Reply::Gone(ending) => Answer::Failed(DriverFailure::Passing(format!("its reader {ending}"))),
            });
        }
    }

    /// A snapshot for those who do not wait for a GPU.
    pub fn read(&mut self, signals: &Signals) -> Result<Snapshot> {
        const PATIENCE: Duration = Duration::from_secs(20);
        self.order(Extras { load: true, links: false });
        match self.collect(signals, Moment::after(PATIENCE))? {
            Answer::Got((snapshot, _)) => Ok(snapshot),
            Answer::Failed(failure) => Err(failure.into()),
            Answer::Late => {
                Err(Error::no_gpu("the NVIDIA driver does not answer").hint("see whether nvidia-smi hangs too"))
            }
        }
    }

    /// Until the next order, the reader becomes readable when a GPU leaves its range or fails.
    pub fn watch(&self, watches: Vec<Watch>) {
        self.helper.channel.post(&ReaderRequest::Watch(watches));
    }
}

impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.helper.channel.as_fd()
    }
}
