//! A record of our own: published whole, locked as proof of life, removed when dropped.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl, openat, renameat};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, futimens};
use nix::sys::time::TimeSpec;
use serde::Serialize;

use super::folder::{CAREFULLY, Folder, SPARED_BY_TMPFILES, leads_to, unmasked};
use super::locked;
use crate::error::Result;
use crate::grant::Id;
use crate::sys::lock::{self, FIRST_BYTE};

/// A record is written under this prefix, then renamed.
pub const DRAFT: &str = "draft-";

pub struct OwnedRecord {
    file: Arc<File>,
    folder: Folder,
    name: String,
    outlasts_us: bool,
}

/// Tells, without opening it, whether a record is still the one under its name.
pub struct Filing {
    path: PathBuf,
    inode: Option<u64>,
}

impl Filing {
    /// Where that cannot be told, it is.
    pub fn is_current(&self) -> bool {
        match self.path.symlink_metadata() {
            Ok(found) => self.inode.is_none_or(|inode| inode == found.ino()),
            Err(cause) => cause.kind() != std::io::ErrorKind::NotFound,
        }
    }
}

impl OwnedRecord {
    /// Replaces any record of that name. `None` if the folder was deleted meanwhile.
    pub fn publish(drafts: &Folder, folder: &Folder, name: String, record: &impl Serialize) -> Result<Option<Self>> {
        let draft = format!("{DRAFT}{}", Id::random());
        let write = || -> nix::Result<File> {
            let flags = CAREFULLY | OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL;
            let mode = Mode::from_bits_truncate(0o644) | SPARED_BY_TMPFILES;
            let mut file = move_high(unmasked(|| openat(drafts, draft.as_str(), flags, mode))?);
            lock::try_lock(&file, FIRST_BYTE)?.then_some(()).ok_or(Errno::ENOENT)?;
            let mut content = serde_json::to_vec(record).map_err(|_| Errno::EINVAL)?;
            content.push(b'\n');
            file.write_all(&content).map_err(|cause| Errno::from_raw(cause.raw_os_error().unwrap_or(libc::EIO)))?;
            renameat(drafts, draft.as_str(), folder, name.as_str())?;
            Ok(file)
        };
        match write() {
            Ok(file) => {
                let owned = Self { file: Arc::new(file), folder: folder.clone(), name, outlasts_us: false };
                locked::register(owned.path(), &owned.file);
                Ok(Some(owned))
            }
            Err(cause) => {
                drafts.remove(&draft);
                if cause == Errno::ENOENT { Ok(None) } else { Err(folder.unusable(cause)) }
            }
        }
    }

    fn path(&self) -> PathBuf {
        self.folder.path.join(&self.name)
    }

    pub fn is_filed(&self) -> bool {
        leads_to(&self.path(), &self.file)
    }

    /// Shows that we are not suspended.
    pub fn touch(&self) {
        let _ = futimens(&*self.file, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW);
    }

    /// Lets the descriptor, and so the lock, survive an exec.
    pub fn keep_across_exec(&self) {
        let _ = fcntl(&*self.file, FcntlArg::F_SETFD(FdFlag::empty()));
    }

    /// Leaves the record in the ledger when this process ends.
    pub fn persist(&mut self) {
        self.outlasts_us = true;
    }

    pub fn filing(&self) -> Filing {
        Filing { path: self.path(), inode: self.file.metadata().ok().map(|file| file.ino()) }
    }
}

impl Drop for OwnedRecord {
    fn drop(&mut self) {
        if !self.outlasts_us && self.is_filed() {
            self.folder.remove(&self.name);
        }
    }
}

/// Out of the way of the numbers that shells and programs pick for themselves. This must precede
/// the lock, which closing the low descriptor would drop.
fn move_high(low: OwnedFd) -> File {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft.min(1024)) as i32;
    match fcntl(&low, FcntlArg::F_DUPFD_CLOEXEC(limit * 15 / 16)) {
        // SAFETY: the call has just returned this descriptor, and nothing else owns it.
        Ok(high) => unsafe { File::from_raw_fd(high) },
        Err(_) => low.into(),
    }
}
