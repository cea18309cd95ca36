//! Wakes a waiter. A wake-up is only a hint: every waiter also looks by itself.
//!
//! Abstract sockets leave no files and, unlike inotify, have no limit of 128 per user.

use crate::grant::Id;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Wake {
    /// Someone has started, or has left the queue.
    QueueChanged = b'm',
    YourTurn = b't',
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

    /// The most urgent message since the last call.
    pub fn receive(&self) -> Option<Wake> {
        let mut byte = [0];
        let next = || {
            self.0
                .recv(&mut byte)
                .ok()
                .map(|_| if byte[0] == Wake::YourTurn as u8 { Wake::YourTurn } else { Wake::QueueChanged })
        };
        std::iter::from_fn(next).take(1024).max()
    }

    /// `false` if nobody is there.
    pub fn send(&self, waiter: Id, wake: Wake) -> bool {
        let sent = address(waiter).and_then(|address| self.0.send_to_addr(&[wake as u8], &address));
        sent.map_or_else(|cause| cause.kind() == std::io::ErrorKind::WouldBlock, |_| true)
    }
}

impl AsFd for WakeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
