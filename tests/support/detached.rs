use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::{Host, until};

/// `./gated TAG [STATUS]` says that it runs, and ends once `Host::open` has been called for its tag.
const GATED: &str = r#"#!/bin/sh
echo $$ >"$1.tmp"; mv "$1.tmp" "$1.pid"; echo "$1 runs"
until [ -e "$1.open" ]; do sleep 0.02; done
echo "$1 ends" >&2; exit "${2:-0}"
"#;

/// As the kernel cuts its name short.
pub const SCHEDULER: &str = "gpurun-schedule";

impl Host {
    /// A host without the driver's delays that has the script `gated`.
    pub fn for_jobs<const N: usize>(cards: [&str; N]) -> Self {
        let host = Self::with_gpus(cards).instant();
        host.script("gated", GATED);
        host
    }

    /// Returns the job's id.
    #[track_caller]
    pub fn detach(&self, words: &str) -> String {
        self.run(&format!("gpurun -d {words}")).succeeds().stdout.trim_end().to_owned()
    }

    pub fn read(&self, file: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(file)).unwrap_or_default()).into_owned()
    }

    pub fn has_started(&self, tag: &str) -> bool {
        self.path(&format!("{tag}.pid")).exists()
    }

    /// Returns the PID of that run of `gated`.
    #[track_caller]
    pub fn until_started(&self, tag: &str) -> u32 {
        until(&format!("{tag} has started"), || self.has_started(tag));
        self.read(&format!("{tag}.pid")).trim().parse().unwrap()
    }

    pub fn open(&self, tag: &str) {
        std::fs::write(self.path(&format!("{tag}.open")), "").unwrap();
    }

    /// The ended jobs, the latest last.
    #[track_caller]
    pub fn history(&self) -> Vec<Value> {
        let status: Value =
            serde_json::from_str(&self.run("gpurun status --history --json").succeeds().stdout).unwrap();
        status["history"].as_array().unwrap().clone()
    }

    /// These fields of each ended job.
    #[track_caller]
    pub fn history_of(&self, keys: &[&str]) -> Value {
        self.history().iter().map(|job| keys.iter().map(|&key| job[key].clone()).collect::<Value>()).collect()
    }

    /// While the result lives, whoever opens this boot's history waits for 45 s, as for a server that is down.
    #[allow(unsafe_code)]
    pub fn hang_history(&self) -> File {
        let file = "state/gpurun/history/$(uname -n)-$(cat /proc/sys/kernel/random/boot_id).jsonl";
        let made = self.run(&format!("mkdir -p state/gpurun/history; touch {file}; printf %s {file}")).succeeds();
        let file = File::open(self.path(&made.stdout)).unwrap();
        // Without an owner, nobody is signalled to give the lease up.
        for (command, value) in [(libc::F_SETLEASE, libc::F_WRLCK), (libc::F_SETOWN, 0)] {
            // SAFETY: the descriptor is open, and both commands take an integer.
            assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), command, value) }, 0);
        }
        file
    }

    /// Nothing is left but the disks, and all that is on those is from an earlier boot.
    pub fn reboot(&self) {
        self.kill_all();
        let boot = "$(cat /proc/sys/kernel/random/boot_id)";
        self.run(&format!("rm -r ledger; grep -rl {boot} state | xargs sed -i \"s/{boot}/earlier/g\"")).succeeds();
    }

    /// Kills every process that runs on this host, as a loss of power would.
    pub fn kill_all(&self) {
        // All stop before any dies, so that none records another's end.
        while let pids @ [_, ..] = &self.processes(|_| true)[..] {
            signal_in_rounds(pids, &[Signal::SIGSTOP, Signal::SIGKILL]);
        }
    }

    /// Sends TERM to every process at one moment, and waits until all have ended, as systemd does before a reboot.
    pub fn shut_down(&self) {
        signal_in_rounds(&self.processes(|_| true), &[Signal::SIGSTOP, Signal::SIGTERM, Signal::SIGCONT]);
        until("all have ended", || self.processes(|_| true).is_empty());
    }
}

/// All get one signal before any gets the next.
fn signal_in_rounds(pids: &[u32], signals: &[Signal]) {
    for &signal in signals {
        pids.iter().for_each(|&pid| _ = kill(Pid::from_raw(pid as i32), signal));
    }
}

/// Detached jobs outlive the processes that a test waits for, and a keeper would create the state folder again.
impl Drop for Host {
    fn drop(&mut self) {
        if self.path("state/gpurun/logs").exists()
            || !self.helpers(SCHEDULER).is_empty()
            || self.path("state/gpurun/environments").exists()
        {
            self.kill_all();
        }
        let start = Instant::now();
        while !self.helpers("gpurun-keeper").is_empty() && start.elapsed() < Duration::from_millis(200) {
            std::thread::sleep(Duration::from_millis(5));
        }
        // That of a pick stays for as long as its --for.
        self.helpers("gpurun-keeper").into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL));
    }
}
