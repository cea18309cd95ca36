//! POSIX record locks: they stay with a process across exec, are not inherited, and name their owner.
//!
//! Closing any descriptor of a file drops all the process's locks on it.

use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

#[derive(Clone, Copy, Debug)]
pub struct Range {
    pub start: i64,
    pub len: i64,
}

pub const FIRST_BYTE: Range = Range { start: 0, len: 1 };

#[derive(Clone, Copy, Debug)]
pub struct Holder {
    /// As numbered in our PID namespace; `None` if it cannot be seen from here.
    pub pid: Option<u32>,
    pub len: i64,
}

fn describe(kind: i32, range: Range) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start,
        l_len: range.len,
        l_pid: 0,
    }
}

/// `false` if another process is in the way.
pub fn try_lock(file: impl AsFd, range: Range) -> nix::Result<bool> {
    match fcntl(file, FcntlArg::F_SETLK(&describe(libc::F_WRLCK, range))) {
        Ok(_) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(cause) => Err(cause),
    }
}

pub fn unlock(file: impl AsFd, range: Range) {
    let _ = fcntl(file, FcntlArg::F_SETLK(&describe(libc::F_UNLCK, range)));
}

/// Who has a write lock in `range`. Taking one needs write access, so a reader cannot fake it.
pub fn writer(file: impl AsFd, range: Range) -> Option<Holder> {
    conflict(file, libc::F_RDLCK, range)
}

/// Who keeps `try_lock` from succeeding.
pub fn blocker(file: impl AsFd, range: Range) -> Option<Holder> {
    conflict(file, libc::F_WRLCK, range)
}

fn conflict(file: impl AsFd, kind: i32, range: Range) -> Option<Holder> {
    let mut lock = describe(kind, range);
    // Only the first form (Linux 3.15) reports our own locks too.
    if fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err() {
        fcntl(&file, FcntlArg::F_GETLK(&mut lock)).ok()?;
    }
    (i32::from(lock.l_type) != libc::F_UNLCK)
        .then(|| Holder { pid: u32::try_from(lock.l_pid).ok().filter(|&pid| pid > 0), len: lock.l_len })
}
