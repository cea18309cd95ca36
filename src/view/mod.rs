//! Everything that people and scripts read.

pub mod grant;
pub mod json;
pub mod names;
pub mod never;
pub mod overview;
pub mod reason;
pub mod table;
pub mod text;
pub mod voice;

use std::io::Write;

use nix::sys::signal::Signal;

use crate::error::{Error, Kind, Result};

/// Writes data to stdout.
pub fn print(text: &str) -> Result<()> {
    // Unbuffered, and unlike `Stdout` it does not hide a closed descriptor.
    let stdout = std::os::fd::AsFd::as_fd(&std::io::stdout()).try_clone_to_owned().map(std::fs::File::from);
    stdout.and_then(|mut stdout| stdout.write_all(text.as_bytes())).map_err(|cause| match cause.kind() {
        std::io::ErrorKind::BrokenPipe => Error::new(Kind::Signal(Signal::SIGPIPE), "broken pipe"),
        _ => Error::failed(format!("cannot write to stdout: {cause}")),
    })
}
