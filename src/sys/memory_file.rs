//! A file that lives in memory, and that nobody can change once it is written.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{FromRawFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

pub fn sealed(name: &CStr, content: &[u8]) -> io::Result<File> {
    // SAFETY: the name is a C string, and the new descriptor is nobody else's. glibc 2.17 has no wrapper for the call.
    let mut file = unsafe {
        let fd = libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
        File::from_raw_fd(Errno::result(fd)? as RawFd)
    };
    file.write_all(content)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK))?;
    Ok(file)
}
