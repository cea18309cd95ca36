//! The reader's own process: keeps NVML open, takes snapshots, and watches free memory between them.

use std::time::Duration;

use super::pace::Pace;
use super::protocol::{ReaderReply, ReaderRequest, Watch};
use crate::gpu::nvidia::nvml::Driver;
use crate::sys::channel::{Channel, Reply};
use crate::sys::helper;
use crate::units::Moment;

const REFRESH: Duration = Duration::from_secs(1);

/// What a reader's process may go on to do.
#[derive(Clone, Copy)]
pub struct Successor {
    /// Called while the client thinks about its first snapshot.
    pub prepare: fn(),
    /// With the client's channel, and NVML still open.
    pub take_over: fn(Channel, Driver),
}

pub fn serve(mut channel: Channel, successor: Option<Successor>) {
    let mut driver = match Driver::open() {
        Ok(driver) => driver,
        Err(failure) => return channel.send(&ReaderReply::Failed(failure)),
    };
    let (mut watches, mut pace, mut refreshed) = (Vec::<Watch>::new(), Pace::default(), Moment::now());
    let mut is_first = true;
    loop {
        let request = match channel.listen(if watches.is_empty() { Moment::NEVER } else { pace.next }) {
            Reply::Got(request) => request,
            Reply::Gone(_) => return,
            Reply::Late => {
                pace.poll(|| {
                    let has_changed = watches.iter().any(|watch| has_left(watch, &driver));
                    if has_changed {
                        watches.clear();
                        channel.send(&ReaderReply::Changed);
                    }
                    has_changed
                });
                continue;
            }
        };
        pace.interrupt();
        match request {
            ReaderRequest::HandOver => return successor.map_or((), |it| (it.take_over)(channel, driver)),
            ReaderRequest::Watch(ranges) => watches = ranges,
            ReaderRequest::Snapshot { extras, surroundings } => {
                watches.clear();
                if (refreshed + REFRESH).has_passed() {
                    driver.refresh();
                    refreshed = Moment::now();
                }
                channel.send(&ReaderReply::Snapshot(driver.snapshot(extras, surroundings), Moment::now()));
            }
        }
        // This can wait until a launch has had its snapshot. The first listing is slow, and the next may be urgent.
        if std::mem::take(&mut is_first) {
            successor.inspect(|successor| (successor.prepare)());
            helper::report_signals();
            driver.units.iter().for_each(|unit| drop(unit.processes()));
        }
    }
}

fn has_left(watch: &Watch, driver: &Driver) -> bool {
    let memory = driver.unit(&watch.gpu).and_then(|unit| unit.memory().ok());
    memory.is_none_or(|memory| memory.free < watch.below || memory.free > watch.above)
}
