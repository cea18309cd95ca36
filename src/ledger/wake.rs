//! Wakes a waiter. A wake-up is only a hint: every waiter also looks by itself.
//!
//! Abstract sockets leave no files and, unlike inotify, have no limit of 128 per user.

use crate::grant::Id;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Wake {
    /// Someone has started, or has joined or left the queue.
    QueueChanged = b'm',
    YourTurn = b't',
}

#[derive(Clone, Copy, Default)]
pub struct Wakes {
    pub queue_changed: bool,
    pub your_turn: bool,
}

pub struct WakeSocket(UnixDatagram);

fn address(waiter: Id) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gpurun/{waiter}"))
}

impl WakeSocket {
    pub fn bind(waiter: Id) -> Option<Self> {
        let socket = UnixDatagram::bind_addr(&address(waiter).ok()?).ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(Self(socket))
    }

    /// What has been sent since the last call.
    pub fn receive(&self) -> Wakes {
        let (mut wakes, mut byte) = (Wakes::default(), [0]);
        for byte in std::iter::from_fn(|| self.0.recv(&mut byte).ok().map(|_| byte[0])).take(1024) {
            *if byte == Wake::YourTurn as u8 { &mut wakes.your_turn } else { &mut wakes.queue_changed } = true;
        }
        wakes
    }
}

/// `false` if nobody is there.
pub fn send(waiter: Id, wake: Wake) -> bool {
    // A socket of its own, since messages that their receivers leave unread would clog a lasting one.
    let attempt = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(&[wake as u8], &address(waiter)?)
    };
    attempt().map_or_else(|cause| cause.kind() == std::io::ErrorKind::WouldBlock, |_| true)
}

impl AsFd for WakeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
