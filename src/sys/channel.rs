//! Messages between two processes, as lines of JSON.

use std::fmt;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::signals::{Signals, first_ready};
use crate::error::Result;
use crate::text::escape;
use crate::units::Moment;

pub enum Reply<T> {
    Got(T),
    Late,
    /// The other side has ended.
    Gone(Ending),
}

/// How the other side ended. A helper that can still do so sends this as its last message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Unexplained,
    Signalled(String),
    Panicked(String),
}

/// Goes on from the name of the helper.
impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unexplained => f.write_str("was killed or crashed"),
            Self::Signalled(signal) => write!(f, "was ended by {signal}"),
            Self::Panicked(message) => write!(f, "panicked, which is a bug in gpurun: {}", escape(message, 400)),
        }
    }
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    [serde_json::to_vec(message).unwrap_or_default(), vec![b'\n']].concat()
}

/// One end of a conversation.
pub struct Channel {
    socket: UnixStream,
    unread: Vec<u8>,
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Vec::new() }
    }

    /// A failure shows as `Gone` at the next receive.
    pub fn send(&self, message: &impl Serialize) {
        let _ = (&self.socket).write_all(&encode(message));
    }

    /// For the main process, where a signal ends the wait.
    pub fn receive<T: DeserializeOwned>(&mut self, signals: &Signals, until: Moment) -> Result<Reply<T>> {
        self.receive_by(|fd| Ok(signals.sleep(&[fd], until)?.is_some()))
    }

    /// Like `receive`, and calls `on_slow` every two seconds meanwhile.
    pub fn receive_slowly<T: DeserializeOwned>(
        &mut self,
        signals: &Signals,
        until: Moment,
        on_slow: &dyn Fn(),
    ) -> Result<Reply<T>> {
        loop {
            match self.receive(signals, until.min(Moment::after(Duration::from_secs(2))))? {
                Reply::Late if !until.has_passed() => on_slow(),
                reply => return Ok(reply),
            }
        }
    }

    /// For helpers.
    pub fn listen<T: DeserializeOwned>(&mut self, until: Moment) -> Reply<T> {
        self.receive_by(|fd| Ok(first_ready(&[fd], until).is_some())).unwrap_or(Reply::Gone(Ending::Unexplained))
    }

    fn receive_by<T: DeserializeOwned>(
        &mut self,
        is_ready: impl Fn(BorrowedFd<'_>) -> Result<bool>,
    ) -> Result<Reply<T>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=end).collect();
                let ending = |_| Reply::Gone(serde_json::from_slice(&line).unwrap_or(Ending::Unexplained));
                return Ok(serde_json::from_slice(&line).map_or_else(ending, Reply::Got));
            }
            if !is_ready(self.socket.as_fd())? {
                return Ok(Reply::Late);
            }
            let mut block = [0; 8192];
            match self.socket.read(&mut block) {
                Ok(0) | Err(_) => return Ok(Reply::Gone(Ending::Unexplained)),
                Ok(length) => self.unread.extend_from_slice(&block[..length]),
            }
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
