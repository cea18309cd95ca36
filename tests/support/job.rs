use std::fs::File;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::{eventually, state_of, until};

/// Reads the line that `gpusim job devices` prints.
#[track_caller]
pub fn devices(stdout: &str) -> Vec<usize> {
    let line =
        stdout.lines().find_map(|line| line.strip_prefix("sees")).unwrap_or_else(|| panic!("no devices in {stdout:?}"));
    line.trim_end_matches('.').split_whitespace().map(|number| number.parse().unwrap()).collect()
}

#[derive(Debug, PartialEq)]
pub struct Outcome {
    /// The exit status, or minus the signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, 0, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, message: &str) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self.says(message)
    }

    #[track_caller]
    pub fn says(self, message: &str) -> Self {
        assert!(self.stderr.contains(message), "expected {message:?} in {self:#?}");
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "expected {text:?} in {self:#?}");
        self
    }
}

/// A process in a group of its own, which is killed when this is dropped.
pub struct Job {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
    is_reaped: bool,
}

impl Job {
    pub fn spawn(mut command: Command, stem: &Path) -> Self {
        let (stdout, stderr) = (stem.with_extension("out"), stem.with_extension("err"));
        command.stdin(Stdio::piped()).stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Self { child: command.process_group(0).spawn().unwrap(), stdout, stderr, is_reaped: false }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub fn is_running(&self) -> bool {
        self.stdout().contains("running")
    }

    pub fn is_queued(&self) -> bool {
        self.stderr().contains("gpurun: waiting")
    }

    /// It stays a zombie until `finish`.
    pub fn has_ended(&self) -> bool {
        matches!(state_of(self.pid()), None | Some('Z'))
    }

    #[track_caller]
    pub fn devices(&self) -> Vec<usize> {
        devices(&self.stdout())
    }

    #[track_caller]
    fn until(self, what: &str, has_happened: impl Fn(&Self) -> bool) -> Self {
        eventually(|| has_happened(&self) || self.has_ended());
        assert!(has_happened(&self), "expected {what:?}\nstdout: {}\nstderr: {}", self.stdout(), self.stderr());
        self
    }

    #[track_caller]
    pub fn until_prints(self, text: &str) -> Self {
        self.until(text, |job| job.stdout().contains(text))
    }

    #[track_caller]
    pub fn until_says(self, text: &str) -> Self {
        self.until(text, |job| job.stderr().contains(text))
    }

    #[track_caller]
    pub fn until_running(self) -> Self {
        self.until_prints("running")
    }

    #[track_caller]
    pub fn until_queued(self) -> Self {
        eventually(|| self.is_queued() || self.is_running() || self.has_ended());
        assert!(self.is_queued(), "expected it to wait\nstdout: {}\nstderr: {}", self.stdout(), self.stderr());
        self
    }

    /// Lets one `wait` step pass.
    pub fn proceed(self) -> Self {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        self
    }

    /// Lets every `wait` step pass.
    pub fn release(&mut self) {
        self.child.stdin = None;
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// As a terminal does for Ctrl-C and Ctrl-Z.
    pub fn signal_group(&self, signal: Signal) {
        killpg(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Leaves it a zombie.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        until("it is dead", || self.has_ended());
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        self.release();
        assert!(eventually(|| self.has_ended()), "it never ends\nstdout: {}\nstderr: {}", self.stdout(), self.stderr());
        let status = self.child.wait().unwrap();
        self.is_reaped = true;
        Outcome {
            code: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.is_reaped {
            let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}
