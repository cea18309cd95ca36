//! The way to the driver: a helper process that has NVML open.
//!
//! A launch starts a private one. Waiters of one user that see the same machine share one, since
//! each costs 15 MiB and the driver starts only about 200 a second.

mod pace;
mod protocol;
mod server;

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

pub use self::protocol::Watch;
use self::protocol::{ReaderReply, ReaderRequest};
use self::server::Successor;
use super::Snapshot;
use super::nvidia::mps;
use super::nvidia::nvml::{DriverFailure, Extras};
use crate::error::{Error, Result};
use crate::sys::channel::{Channel, Ending, Reply};
use crate::sys::helper::{self, Helper};
use crate::sys::service;
use crate::sys::signals::Signals;
use crate::units::Moment;

const TITLE: &CStr = c"gpurun-nvml";

pub enum Answer<T> {
    Got(T),
    Failed(DriverFailure),
    Late,
}

enum Link {
    Private(Helper),
    /// A private reader that has a successor.
    Reusable(Helper),
    /// A shared reader that we started. It ends by itself once it has no clients.
    Started(Helper),
    Joined(Channel),
}

pub struct Reader {
    link: Link,
}

impl Reader {
    pub fn start() -> Result<Self> {
        let helper = Helper::start(TITLE, |channel| server::serve(channel, None, None))?;
        Ok(Self { link: Link::Private(helper) })
    }

    /// Starts a private reader whose process `successor` can take over.
    pub fn start_for(successor: Successor) -> Result<Self> {
        Ok(Self {
            link: Link::Reusable(Helper::start(TITLE, |channel| server::serve(channel, None, Some(successor)))?),
        })
    }

    /// Leaves the process to its successor, if it has one and may outlast an exec.
    pub fn hand_over(self) -> Option<Helper> {
        let Link::Reusable(helper) = self.link else { return None };
        helper.channel.send(&ReaderRequest::HandOver);
        (!helper.is_child()).then_some(helper)
    }

    /// Joins the shared reader of this name, or starts it. `None` where neither can be done.
    pub fn shared(name: &str) -> Option<Self> {
        let link = match service::connect(name) {
            Some(channel) => Link::Joined(channel),
            None if helper::orphans_return_to_us() => return None,
            None => {
                let mut helper =
                    Helper::start_orphan(TITLE, |channel| server::serve(channel, Some(name), None)).ok()?;
                helper.let_go();
                Link::Started(helper)
            }
        };
        Some(Self { link })
    }

    pub fn is_shared(&self) -> bool {
        !matches!(self.link, Link::Private(_) | Link::Reusable(_))
    }

    /// Waits for NVML to start. Only for a reader that has not been asked anything yet.
    pub fn ready(&mut self, signals: &Signals, until: Moment) -> Result<Answer<()>> {
        self.expect(signals, until, |reply| matches!(reply, ReaderReply::Ready).then_some(()))
    }

    /// Asks for a snapshot, which `collect` returns with the moment at which it was complete.
    pub fn order(&self, extras: Extras) {
        self.channel().send(&ReaderRequest::Snapshot { extras, has_mps_daemon: mps::daemon_is_running() });
    }

    pub fn collect(&mut self, signals: &Signals, until: Moment) -> Result<Answer<(Snapshot, Moment)>> {
        self.expect(signals, until, |reply| match reply {
            ReaderReply::Snapshot(snapshot, taken) => Some((snapshot, taken)),
            _ => None,
        })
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

    /// Until the next order, the descriptor becomes readable when a GPU leaves its range or fails.
    pub fn watch(&self, watches: Vec<Watch>) -> BorrowedFd<'_> {
        self.channel().send(&ReaderRequest::Watch(watches));
        self.channel().as_fd()
    }

    /// Ends the reader for all its clients.
    pub fn dismiss(self) {
        self.channel().send(&ReaderRequest::Quit);
    }

    fn channel(&self) -> &Channel {
        match &self.link {
            Link::Private(helper) | Link::Reusable(helper) | Link::Started(helper) => &helper.channel,
            Link::Joined(channel) => channel,
        }
    }

    fn channel_mut(&mut self) -> &mut Channel {
        match &mut self.link {
            Link::Private(helper) | Link::Reusable(helper) | Link::Started(helper) => &mut helper.channel,
            Link::Joined(channel) => channel,
        }
    }

    fn expect<T>(
        &mut self,
        signals: &Signals,
        until: Moment,
        wanted: impl Fn(ReaderReply) -> Option<T>,
    ) -> Result<Answer<T>> {
        loop {
            return Ok(match self.channel_mut().receive(signals, until)? {
                Reply::Got(ReaderReply::Failed(failure)) => Answer::Failed(failure),
                Reply::Got(reply) => match wanted(reply) {
                    Some(value) => Answer::Got(value),
                    None => continue,
                },
                Reply::Late => Answer::Late,
                Reply::Gone(ending @ Ending::Panicked(_)) => {
                    return Err(Error::failed(format!("the driver's reader {ending}")));
                }
                Reply::Gone(ending) => Answer::Failed(DriverFailure::Passing(format!("its reader {ending}"))),
            });
        }
    }
}
