//! The pause between two pages of `--watch`, which `q` ends.
//!
//! The terminal's mode is changed for the pause alone, while no signal can end or stop us unawares.

use std::io::{IsTerminal, stdin, stdout};
use std::os::fd::AsFd;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::termios::{LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, read, tcgetpgrp};

use crate::error::Result;
use crate::sys::signals::{Deferred, Signals};
use crate::units::Moment;

pub enum Next {
    Page,
    Quit,
}

pub fn pause(until: Moment) -> Result<Next> {
    let signals = Signals::handle()?;
    if let Some(keyboard) = Keyboard::take() {
        loop {
            match signals.sleep(&[keyboard.stop.as_fd(), stdin().as_fd()], until)? {
                // Ctrl-Z takes effect as the keyboard is given back.
                None | Some(0) => return Ok(Next::Page),
                Some(_) => match key() {
                    Some(b'q' | b'Q') => return Ok(Next::Quit),
                    Some(_) => {}
                    None => break,
                },
            }
        }
    }
    signals.sleep(&[], until).map(|_| Next::Page)
}

/// One at a time, so that what is typed after `q` reaches the shell. `None` once the terminal is not ours.
fn key() -> Option<u8> {
    let mut key = [0];
    (read(stdin(), &mut key) == Ok(1)).then_some(key[0])
}

/// While this lives, keys arrive without Enter and are not echoed.
struct Keyboard {
    found: Termios,
    ours: Termios,
    /// Readable while a Ctrl-Z is put off.
    stop: SignalFd,
    _stops: Deferred,
}

impl Keyboard {
    /// `None` where the keys are meant for another program: a pager, or the shell while we are in the background.
    fn take() -> Option<Self> {
        let inherited_mask = SigSet::thread_get_mask().ok()?;
        let stops = Deferred::stops();
        if !stdout().is_terminal() || tcgetpgrp(stdin()) != Ok(getpgrp()) {
            return None;
        }
        let ctrl_z = [Signal::SIGTSTP].into_iter().filter(|&signal| !inherited_mask.contains(signal)).collect();
        let stop = SignalFd::with_flags(&ctrl_z, SfdFlags::SFD_CLOEXEC).ok()?;
        let found = tcgetattr(stdin()).ok()?;
        let mut ours = found.clone();
        ours.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
        ours.control_chars[SpecialCharacterIndices::VMIN as usize] = 0;
        ours.control_chars[SpecialCharacterIndices::VTIME as usize] = 0;
        tcsetattr(stdin(), SetArg::TCSANOW, &ours).ok()?;
        Some(Self { found, ours, stop, _stops: stops })
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        // After a SIGSTOP, or a Ctrl-Z that stopped our script first, the shell may have set a mode of its own.
        let mode = |mode: &Termios| (mode.input_flags, mode.local_flags, mode.control_chars);
        if tcgetattr(stdin()).is_ok_and(|now| mode(&now) == mode(&self.ours)) {
            let _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.found);
        }
    }
}
