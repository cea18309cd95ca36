//! One GPU's loop: answers the library, and reviews the GPU between its questions.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::gpu::{Exchange, GuardedGpu};
use crate::guard::socket::{Caller, GuardSocket, Heard};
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

pub fn serve(mut gpu: GuardedGpu, socket: &GuardSocket) -> ! {
    let (mut open, mut next_review, mut spin_until) = (Vec::<Open>::new(), Moment(0), Moment(0));
    loop {
        let callers = open.iter().map(|open| open.caller.as_fd());
        let sources: Vec<BorrowedFd<'_>> = callers.chain([socket.as_fd()]).chain(gpu.exits()).collect();
        let ready = first_ready(&sources, if spin_until.has_passed() { next_review } else { Moment(0) });
        let heard_from = match ready {
            Some(position) if position < open.len() => Some(open.remove(position)),
            Some(position) if position == open.len() => {
                socket.accept().map(|caller| Open { caller, exchange: Exchange::default(), began: Moment::now() })
            }
            Some(_) => {
                next_review = Moment(0);
                None
            }
            None => {
                open.iter().filter(|_| !spin_until.has_passed()).for_each(|open| gpu.reach_for_freed(&open.exchange));
                None
            }
        };
        if let Some(mut current) = heard_from {
            let heard = current.caller.receive();
            if let Heard::Request(request) = heard {
                let reply = gpu.answer(current.caller.pid, request, &mut current.exchange);
                current.caller.send(reply);
                spin_until = if reply.is_urgent { Moment::after(SPIN) } else { Moment(0) };
            }
            // To the back, so that a busy caller keeps no other waiting.
            open.extend((!matches!(heard, Heard::End)).then_some(current));
            open.drain(..open.len().saturating_sub(MOST_CALLERS));
        }
        let is_busy = open.iter().any(|open| !(open.began + PATIENCE).has_passed());
        // A review in the middle of an urgent exchange would leave memory lying free for longer.
        let is_overdue = (next_review + Duration::from_millis(10)).has_passed();
        if next_review.has_passed() && (!is_busy || spin_until.has_passed() || is_overdue) {
            next_review = Moment::after(gpu.review(is_busy));
        }
    }
}
