use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::pty::{Winsize, openpty};

use super::{Host, eventually};

/// A shell script with a pseudo-terminal as its controlling terminal.
pub struct Terminal {
    master: File,
    child: Child,
    pub output: String,
    unread: Vec<u8>,
}

impl Terminal {
    pub fn run(host: &Host, columns: u16, script: &str) -> Self {
        let pty = openpty(&Winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        for end in [&pty.master, &pty.slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        fcntl(&pty.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        let mut command = host.command("setsid");
        command.args(["--ctty", "sh", "-c", script]).env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end());
        Self { child: command.spawn().unwrap(), master: pty.master.into(), output: String::new(), unread: Vec::new() }
    }

    fn read(&mut self) {
        let _ = self.master.read_to_end(&mut self.unread);
        self.output = String::from_utf8_lossy(&self.unread).into_owned();
    }

    #[track_caller]
    pub fn until_shows(&mut self, text: &str) {
        let has_shown = eventually(|| {
            self.read();
            self.output.contains(text)
        });
        assert!(has_shown, "expected {text:?} in {:?}", self.output);
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn finish(&mut self) -> std::process::ExitStatus {
        let has_ended = eventually(|| {
            self.read();
            self.child.try_wait().unwrap().is_some()
        });
        assert!(has_ended, "it never ends: {:?}", self.output);
        self.read();
        self.child.wait().unwrap()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
