//! Signal handlers, for the processes that never exec.
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use nix::sys::signal::Signal;
use signal_hook::{SigId, flag, low_level};

/// A handler cannot be taken out again, so a process has one set of them.
static INSTALLED: OnceLock<Handlers> = OnceLock::new();

/// Notes the signals that come while it is catching. At other times they have their default action.
pub struct Handlers {
    woken: UnixStream,
    caught: Arc<AtomicUsize>,
    acts_by_default: Arc<AtomicBool>,
    actions: Vec<SigId>,
}

impl Handlers {
    pub fn install(signals: impl Iterator<Item = Signal>) -> io::Result<&'static Self> {
        if let Some(installed) = INSTALLED.get() {
            return Ok(installed);
        }
        let (woken, waker) = UnixStream::pair()?;
        woken.set_nonblocking(true)?;
        let mut handlers =
            Self { woken, caught: Arc::default(), acts_by_default: Arc::new(true.into()), actions: Vec::new() };
        for signal in signals.map(|signal| signal as i32) {
            handlers.actions.extend([
                flag::register_conditional_default(signal, Arc::clone(&handlers.acts_by_default))?,
                flag::register_usize(signal, Arc::clone(&handlers.caught), signal as usize)?,
                low_level::pipe::register(signal, waker.try_clone()?)?,
            ]);
        }
        Ok(INSTALLED.get_or_init(|| handlers))
    }

    pub fn set_catching(&self, is_catching: bool) {
        self.acts_by_default.store(!is_catching, SeqCst);
    }

    pub fn caught(&self) -> Option<Signal> {
        let _ = (&self.woken).read(&mut [0; 16]);
        Signal::try_from(self.caught.load(SeqCst) as i32).ok()
    }
}

/// Readable once a signal has been caught.
impl AsFd for Handlers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.woken.as_fd()
    }
}

/// In a forked helper: signal-hook takes its handlers for installed, so they must stay.
pub fn are_inherited() -> bool {
    INSTALLED.get().is_some()
}

/// For a forked helper, before it closes the descriptors that its parent's handlers write to.
pub fn forget_inherited() {
    INSTALLED
        .get()
        .into_iter()
        .flat_map(|handlers| &handlers.actions)
        .for_each(|&action| _ = low_level::unregister(action));
}

/// Has `signal` write `last_words` to `socket`, and then end the process as it would have.
pub fn report_and_die(signal: Signal, socket: &'static UnixStream, last_words: Vec<u8>) -> io::Result<()> {
    let action = move || {
        let _ = { socket }.write(&last_words);
        let _ = low_level::emulate_default_handler(signal as i32);
    };
    // SAFETY: the action makes only system calls that are safe in a handler, and allocates nothing.
    unsafe { low_level::register(signal as i32, action) }.map(drop)
}
