//! The lock around the books. Nothing that a job does can make it wait for ever.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::{AtomicU64, Ordering};

use super::books::Books;
use super::libc;

/// How often, 100 µs apart, a thread tries. The holder may have left by a jump out of a signal handler.
const ATTEMPTS: u32 = 200_000;

/// The holder's PID, and below that what tells it from other threads. Zero while nobody has the lock.
static HOLDER: AtomicU64 = AtomicU64::new(0);
static SHARED: Shared = Shared(UnsafeCell::new((0, Books::new())));

/// The books, and the PID whose they are.
struct Shared(UnsafeCell<(c_int, Books)>);

// SAFETY: only the holder of the lock touches it.
unsafe impl Sync for Shared {}

/// Runs `work`, unless the lock cannot be had.
pub fn with_books<T>(work: impl FnOnce(&mut Books) -> T) -> Option<T> {
    // A thread that was cancelled in one of our system calls would keep the lock.
    let (mut cancellation, pid) = (0, libc::getpid());
    libc::pthread_setcancelstate(libc::PTHREAD_CANCEL_DISABLE, &mut cancellation);
    let outcome = acquire(pid).then(|| {
        // SAFETY: we hold the lock. A parent's books may have been half written at the fork, so they are not dropped.
        let books = unsafe {
            if (*SHARED.0.get()).0 != pid {
                SHARED.0.get().write((pid, Books::new()));
            }
            &mut (*SHARED.0.get()).1
        };
        let outcome = work(books);
        HOLDER.store(0, Ordering::Release);
        outcome
    });
    libc::pthread_setcancelstate(cancellation, &mut 0);
    outcome
}

fn acquire(pid: c_int) -> bool {
    let us = (pid as u64) << 32 | u64::from((libc::pthread_self() >> 6) as u32);
    for _ in 0..ATTEMPTS {
        let holder = HOLDER.load(Ordering::Relaxed);
        // A holder in another process had the lock as we were forked.
        let is_free = holder >> 32 != us >> 32;
        if is_free && HOLDER.compare_exchange(holder, us, Ordering::Acquire, Ordering::Relaxed).is_ok() {
            return true;
        } else if holder == us {
            // A signal handler has interrupted this thread.
            return false;
        }
        libc::usleep(100);
    }
    false
}
