//! Messages between two processes, as lines of JSON.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::signals::{Signals, first_ready};
use crate::error::Result;
use crate::units::Moment;

pub enum Reply<T> {
    Got(T),
    Late,
    /// The other side has ended.
    Gone,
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
        if let Ok(mut line) = serde_json::to_vec(message) {
            line.push(b'\n');
            let _ = io::Write::write_all(&mut &self.socket, &line);
        }
    }

    /// For the main process, where a signal ends the wait.
    pub fn receive<T: DeserializeOwned>(&mut self, signals: &Signals, until: Moment) -> Result<Reply<T>> {
        self.receive_by(|fd| Ok(signals.sleep(&[fd], until)?.is_some()))
    }

    /// For helpers.
    pub fn listen<T: DeserializeOwned>(&mut self, until: Moment) -> Reply<T> {
        self.receive_by(|fd| Ok(first_ready(&[fd], until).is_some())).unwrap_or(Reply::Gone)
    }

    fn receive_by<T: DeserializeOwned>(
        &mut self,
        is_ready: impl Fn(BorrowedFd<'_>) -> Result<bool>,
    ) -> Result<Reply<T>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let message = serde_json::from_slice(&self.unread[..end]);
                self.unread.drain(..=end);
                return Ok(message.map_or(Reply::Gone, Reply::Got));
            }
            if !is_ready(self.socket.as_fd())? {
                return Ok(Reply::Late);
            }
            let mut block = [0; 8192];
            match self.socket.read(&mut block) {
                Ok(0) | Err(_) => return Ok(Reply::Gone),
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
