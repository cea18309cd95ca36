//! The way to the driver: a helper process that has NVML open.
//!
//! A launch starts a private one. Waiters of one user that see the same machine share one, since
//! each costs 15 MiB and the driver starts only about 200 a second.
//!
//! An administrator cannot reset a GPU while any process has NVML open, and only a process's exit is
//! sure to close it. So while a GPU awaits a reset or has just been excluded, each snapshot has a
//! reader of its own.

mod pace;
mod protocol;
mod server;

use std::cell::Cell;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

pub use self::protocol::Watch;
use self::protocol::{ReaderReply, ReaderRequest};
pub use self::server::Successor;
use super::nvidia::mps::Daemon;
use super::nvidia::nvml::{DriverFailure, Extras, Surroundings};
use super::{Snapshot, slurm};
use crate::error::{Error, Result};
use crate::settings;
use crate::sys::channel::{Channel, Ending, Reply};
use crate::sys::helper::{self, Helper};
use crate::sys::service::{self, Listener};
use crate::sys::signals::Signals;
use crate::timing::TICK;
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
    /// No reader until the next snapshot is collected. The timer stands in for its watch.
    Closed {
        ordered: Cell<Extras>,
        timer: TimerFd,
    },
}

impl Link {
    fn closed() -> Option<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).ok()?;
        Some(Self::Closed { ordered: Cell::default(), timer })
    }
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
        if settings::expects_reset() {
            return Link::closed().map(|link| Self { link });
        }
        let link = match service::connect(name) {
            Some(channel) => Link::Joined(channel),
            None if helper::orphans_return_to_us() => return None,
            // The name is taken before the fork, so that of waiters who come at once only one starts a reader.
            None => match Listener::bind(name) {
                Some(listener) => {
                    let serve = |channel, listener| server::serve(channel, Some(listener), None);
                    Link::Started(Helper::start_service(TITLE, listener, serve).ok()?)
                }
                None => Link::Joined(service::connect(name)?),
            },
        };
        Some(Self { link })
    }

    /// Whether this may be kept through a sleep: it has no process of its own.
    pub fn is_shared(&self) -> bool {
        !matches!(self.link, Link::Private(_) | Link::Reusable(_))
    }

    /// Waits for NVML to start. Only for a reader that has not been asked anything yet.
    pub fn ready(&mut self, signals: &Signals, until: Moment) -> Result<Answer<()>> {
        if matches!(self.link, Link::Closed { .. }) {
            return Ok(Answer::Got(()));
        }
        self.expect(signals, until, |reply| matches!(reply, ReaderReply::Ready).then_some(()))
    }

    /// Asks for a snapshot, which `collect` returns with the moment at which it was complete.
    pub fn order(&self, extras: Extras) {
        if let Link::Closed { ordered, .. } = &self.link {
            return ordered.set(extras);
        }
        let surroundings = Surroundings { mps_daemon: Daemon::find(), needs_minors: slurm::has_allocation() };
        self.send(&ReaderRequest::Snapshot { extras, surroundings });
    }

    pub fn collect(&mut self, signals: &Signals, until: Moment) -> Result<Answer<(Snapshot, Moment)>> {
        if let Link::Closed { ordered, .. } = &self.link {
            let extras = ordered.get();
            *self = Self::start()?;
            self.order(extras);
        }
        let answer = self.expect(signals, until, |reply| match reply {
            ReaderReply::Snapshot(snapshot, taken) => Some((snapshot, taken)),
            _ => None,
        })?;
        // A launch that need not wait has a use for its reader.
        let makes_way = !matches!(self.link, Link::Reusable(_)) && settings::expects_reset();
        if matches!(&answer, Answer::Got((snapshot, _)) if makes_way || snapshot.awaits_reset())
            && let Some(closed) = Link::closed()
        {
            self.send(&ReaderRequest::Quit);
            self.link = closed;
        }
        Ok(answer)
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
        let channel = match &self.link {
            Link::Private(helper) | Link::Reusable(helper) | Link::Started(helper) => &helper.channel,
            Link::Joined(channel) => channel,
            Link::Closed { timer, .. } => {
                let _ = match watches.is_empty() {
                    true => timer.unset(),
                    false => timer.set(Expiration::OneShot(TICK.into()), TimerSetTimeFlags::empty()),
                };
                return timer.as_fd();
            }
        };
        channel.send(&ReaderRequest::Watch(watches));
        channel.as_fd()
    }

    /// Ends the reader for all its clients.
    pub fn dismiss(self) {
        self.send(&ReaderRequest::Quit);
    }

    fn send(&self, request: &ReaderRequest) {
        match &self.link {
            Link::Private(helper) | Link::Reusable(helper) | Link::Started(helper) => helper.channel.send(request),
            Link::Joined(channel) => channel.send(request),
            Link::Closed { .. } => {}
        }
    }

    fn expect<T>(
        &mut self,
        signals: &Signals,
        until: Moment,
        wanted: impl Fn(ReaderReply) -> Option<T>,
    ) -> Result<Answer<T>> {
        let channel = match &mut self.link {
            Link::Private(helper) | Link::Reusable(helper) | Link::Started(helper) => &mut helper.channel,
            Link::Joined(channel) => channel,
            Link::Closed { .. } => return Ok(Answer::Late),
        };
        loop {
            return Ok(match channel.receive(signals, until)? {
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
