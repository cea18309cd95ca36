//! Wakes a waiter. A ring is only a hint: every waiter also looks by itself.
//!
//! Abstract sockets leave no files and, unlike inotify, have no limit of 128 per user.

use crate::grant::Id;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Ring {
    /// Someone has started, or has left the queue.
    Moved = b'm',
    YourTurn = b't',
}

pub struct Bell(UnixDatagram);

fn address(waiter: Id) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gpurun/{waiter}"))
}

impl Bell {
    pub fn hang(waiter: Id) -> Option<Self> {
        let socket = UnixDatagram::bind_addr(&address(waiter).ok()?).ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(Self(socket))
    }

    /// The most urgent ring since the last call.
    pub fn hear(&self) -> Option<Ring> {
        let mut byte = [0];
        let next = || {
            self.0
                .recv(&mut byte)
                .ok()
                .map(|_| if byte[0] == Ring::YourTurn as u8 { Ring::YourTurn } else { Ring::Moved })
        };
        std::iter::from_fn(next).take(1024).max()
    }

    /// `false` if nobody is there.
    pub fn ring(&self, waiter: Id, ring: Ring) -> bool {
        let sent = address(waiter).and_then(|address| self.0.send_to_addr(&[ring as u8], &address));
        sent.map_or_else(|cause| cause.kind() == std::io::ErrorKind::WouldBlock, |_| true)
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
