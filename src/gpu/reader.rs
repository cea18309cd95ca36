//! The helper that keeps NVML open, takes snapshots, and watches free memory between them.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Snapshot;
use super::nvidia::nvml::{Driver, DriverFailure, Extras};
use super::pace::Pace;
use crate::error::{Error, Result};
use crate::grant::Uuid;
use crate::sys::helper::{Channel, Helper, Reply};
use crate::sys::signals::Signals;
use crate::units::{Mib, Moment};

const REFRESH: Duration = Duration::from_secs(1);

/// The range of free memory on one GPU within which nothing changes for the waiter.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watch {
    pub gpu: Uuid,
    pub below: Mib,
    pub above: Mib,
}

#[derive(Serialize, Deserialize)]
enum ReaderRequest {
    Snapshot(Extras),
    Watch(Vec<Watch>),
}

#[derive(Serialize, Deserialize)]
enum ReaderReply {
    Ready,
    Failed(DriverFailure),
    Snapshot(Snapshot, Moment),
    Changed,
}

pub enum Answer<T> {
    Got(T),
    Failed(DriverFailure),
    Late,
}

pub struct Reader {
    helper: Helper,
    is_ready: bool,
}

impl Reader {
    pub fn start() -> Result<Self> {
        Ok(Self { helper: Helper::start(c"gpurun-nvml", serve)?, is_ready: false })
    }

    /// Waits for NVML to start, so that a snapshot after it takes no time.
    pub fn ready(&mut self, signals: &Signals, until: Moment) -> Result<Answer<()>> {
        if self.is_ready {
            return Ok(Answer::Got(()));
        }
        let answer = self.expect(signals, until, |report| matches!(report, ReaderReply::Ready).then_some(()))?;
        self.is_ready = matches!(answer, Answer::Got(()));
        Ok(answer)
    }

    /// Asks for a snapshot, which `collect` returns with the moment at which it was complete.
    pub fn order(&self, extras: Extras) {
        self.helper.channel.send(&ReaderRequest::Snapshot(extras));
    }

    pub fn collect(&mut self, signals: &Signals, until: Moment) -> Result<Answer<(Snapshot, Moment)>> {
        self.expect(signals, until, |report| match report {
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
        self.helper.channel.send(&ReaderRequest::Watch(watches));
        self.helper.channel.as_fd()
    }

    fn expect<T>(
        &mut self,
        signals: &Signals,
        until: Moment,
        wanted: impl Fn(ReaderReply) -> Option<T>,
    ) -> Result<Answer<T>> {
        loop {
            return Ok(match self.helper.channel.receive(signals, until)? {
                Reply::Got(ReaderReply::Failed(failure)) => Answer::Failed(failure),
                Reply::Got(report) => match wanted(report) {
                    Some(value) => Answer::Got(value),
                    None => continue,
                },
                Reply::Late => Answer::Late,
                Reply::Gone => Answer::Failed(DriverFailure::Passing("its reader was killed or crashed".to_owned())),
            });
        }
    }
}

fn serve(mut channel: Channel) {
    let mut driver = match Driver::open() {
        Ok(driver) => driver,
        Err(failure) => return channel.send(&ReaderReply::Failed(failure)),
    };
    // The first listing is slow, and the first snapshot may be wanted in a hurry.
    driver.units.iter().for_each(|unit| drop(unit.processes()));
    channel.send(&ReaderReply::Ready);
    let mut refreshed = Moment::now();
    let mut watches: Vec<Watch> = Vec::new();
    let mut pace = Pace::default();
    loop {
        match channel.listen(if watches.is_empty() { Moment::NEVER } else { pace.next }) {
            Reply::Gone => return,
            Reply::Got(ReaderRequest::Watch(ordered)) => watches = ordered,
            Reply::Got(ReaderRequest::Snapshot(extras)) => {
                watches.clear();
                pace.interrupt();
                if (refreshed + REFRESH).has_passed() {
                    driver.refresh();
                    refreshed = Moment::now();
                }
                channel.send(&ReaderReply::Snapshot(driver.snapshot(extras), Moment::now()));
            }
            Reply::Late => {
                if pace.poll(|| watches.iter().any(|watch| has_left(&driver, watch))) {
                    watches.clear();
                    channel.send(&ReaderReply::Changed);
                }
            }
        }
    }
}

fn has_left(driver: &Driver, watch: &Watch) -> bool {
    let memory = driver.units.iter().find(|unit| unit.uuid == watch.gpu).and_then(|unit| unit.memory().ok());
    memory.is_none_or(|memory| memory.free < watch.below || memory.free > watch.above)
}
