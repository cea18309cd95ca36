//! The keeper's end of the library's exchanges about one GPU.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;

use nix::errno::Errno;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr};

use super::wire::{Reply, Request, SOCKET_PREFIX};
use crate::grant::{Id, Uuid};
use crate::sys::user::local_uid;

pub struct GuardSocket(UnixListener);

impl GuardSocket {
    pub fn bind(claim: Id, gpu: &Uuid) -> nix::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
        let name = format!("{SOCKET_PREFIX}{claim}{}", gpu.digits());
        socket::bind(listener.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        Ok(Self(listener.into()))
    }

    /// Anyone can call an abstract name, so other users are hung up on.
    pub fn accept(&self) -> Option<Caller> {
        let socket = OwnedFd::from(self.0.accept().ok()?.0);
        let peer = socket::getsockopt(&socket, PeerCredentials).ok().filter(|peer| peer.uid() == local_uid())?;
        Some(Caller { socket, pid: peer.pid().try_into().ok()? })
    }
}

impl AsFd for GuardSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Nothing here blocks, so a process that is stopped in an exchange holds up no other.
pub struct Caller {
    socket: OwnedFd,
    pub pid: u32,
}

pub enum Heard {
    Request(Request),
    NothingYet,
    /// It has hung up, or sent something that is no request.
    End,
}

impl Caller {
    pub fn receive(&self) -> Heard {
        let mut words = [[0; 8]; 3];
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC;
        match socket::recv(self.socket.as_raw_fd(), words.as_flattened_mut(), flags) {
            Ok(length) if length == size_of_val(&words) => Request::decode(words).map_or(Heard::End, Heard::Request),
            Err(Errno::EAGAIN | Errno::EINTR) => Heard::NothingYet,
            _ => Heard::End,
        }
    }

    pub fn send(&self, reply: Reply) {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let _ = socket::send(self.socket.as_raw_fd(), reply.encode().as_flattened(), flags);
    }
}

impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
