//! One GPU's loop: answers the library, and reviews the GPU between its questions.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::gpu::{Exchange, GuardedGpu};
use crate::guard::socket::{Caller, GuardSocket, Heard};
use crate::guard::wire::Request;
use crate::keeper::awaited_job::GpuReading;
use crate::keeper::silence::{Attendant, Probe};
use crate::sys::signals::first_ready;
use crate::units::Moment;

/// Beyond this, the oldest caller is hung up on.
const MOST_CALLERS: usize = 128;
/// What is held is left alone during an exchange, unless that takes longer than this.
const PATIENCE: Duration = Duration::from_millis(250);
/// The next message of an urgent exchange is awaited without sleeping for this long.
const SPIN: Duration = Duration::from_micros(1500);

struct Open {
    caller: Caller,
    exchange: Exchange,
    began: Moment,
}

struct Server {
    gpu: GuardedGpu,
    socket: GuardSocket,
    open: Vec<Open>,
    /// The question that is being answered. Without one, the work at hand is a review.
    asked: Option<(Open, Request)>,
    has_reviewed: bool,
    next_review: Moment,
    spin_until: Moment,
}

pub fn serve(gpu: GuardedGpu, socket: GuardSocket) {
    let silence = gpu.silence.clone();
    silence.attend(Server {
        gpu,
        socket,
        open: Vec::new(),
        asked: None,
        has_reviewed: false,
        next_review: Moment(0),
        spin_until: Moment(0),
    });
}

impl Attendant for Server {
    fn await_work(&mut self) -> Option<Probe> {
        // A review that has just been made lets the callers go first, however soon it wants the next.
        let mut may_review = !self.has_reviewed;
        loop {
            if may_review && self.is_review_due() {
                return Some(self.gpu.probe_for_review());
            }
            self.asked = self.listen();
            if let Some((open, request)) = &self.asked {
                return self.gpu.probe_for(open.caller.pid, *request, &open.exchange);
            }
            may_review = true;
        }
    }

    fn work(&mut self, reading: Option<GpuReading>) {
        self.has_reviewed = self.asked.is_none();
        let Some((mut current, request)) = self.asked.take() else {
            self.next_review = Moment::after(self.gpu.review(reading, self.is_busy()));
            return;
        };
        let reply = self.gpu.answer(current.caller.pid, request, &mut current.exchange, reading);
        current.caller.send(reply);
        self.spin_until = if reply.is_urgent { Moment::after(SPIN) } else { Moment(0) };
        self.put_back(current);
    }

    fn has_finished(&self) -> bool {
        false
    }
}

impl Server {
    /// Waits for one event, or until the next review.
    fn listen(&mut self) -> Option<(Open, Request)> {
        let callers = self.open.iter().map(|open| open.caller.as_fd());
        let sources: Vec<BorrowedFd<'_>> = callers.chain([self.socket.as_fd()]).chain(self.gpu.exits()).collect();
        let current =
            match first_ready(&sources, if self.spin_until.has_passed() { self.next_review } else { Moment(0) }) {
                Some(position) if position < self.open.len() => self.open.remove(position),
                Some(position) if position == self.open.len() => {
                    Open { caller: self.socket.accept()?, exchange: Exchange::default(), began: Moment::now() }
                }
                Some(_) => {
                    self.next_review = Moment(0);
                    return None;
                }
                None => {
                    for open in self.open.iter().filter(|_| !self.spin_until.has_passed()) {
                        self.gpu.reach_for_freed(&open.exchange);
                    }
                    return None;
                }
            };
        match current.caller.receive() {
            Heard::Request(request) => return Some((current, request)),
            Heard::NothingYet => self.put_back(current),
            Heard::End => {}
        }
        None
    }

    /// To the back, so that a busy caller keeps no other waiting.
    fn put_back(&mut self, caller: Open) {
        self.open.push(caller);
        self.open.drain(..self.open.len().saturating_sub(MOST_CALLERS));
    }

    fn is_busy(&self) -> bool {
        self.open.iter().any(|open| !(open.began + PATIENCE).has_passed())
    }

    fn is_review_due(&self) -> bool {
        // A review in the middle of an urgent exchange would leave memory lying free for longer.
        let is_overdue = (self.next_review + Duration::from_millis(10)).has_passed();
        self.next_review.has_passed() && (!self.is_busy() || self.spin_until.has_passed() || is_overdue)
    }
}
