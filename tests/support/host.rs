use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use super::{Job, Outcome, until};

/// What `Host::launch` runs: it says what it sees, and ends when its input does.
const IDLE_JOB: &str = "gpusim job devices say=running wait";

/// Builds the simulated driver once for each version of its source.
fn driver() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sim");
        let mut files: Vec<_> =
            source.read_dir().unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
        files.sort();
        let mut hasher = DefaultHasher::new();
        files.hash(&mut hasher);
        let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("sim-{:x}", hasher.finish()));
        if !built.exists() {
            let draft = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            assert!(Command::new("sh").arg(source.join("build.sh")).arg(draft.path()).status().unwrap().success());
            // Fails if another test process was faster, which is as good.
            let _ = std::fs::rename(draft.path(), &built);
        }
        built
    })
}

pub struct Host {
    folder: TempDir,
    /// Has the simulated driver and `gpusim`.
    pub driver: PathBuf,
    pub binary: PathBuf,
    jobs: AtomicUsize,
}

impl Host {
    /// Each card as `24G` or `24G:Name`. The driver reserves 480 MiB of it.
    pub fn with_gpus<const N: usize>(cards: [&str; N]) -> Self {
        let folder = TempDir::new().unwrap();
        let host = Self {
            folder,
            driver: driver().to_owned(),
            binary: env!("CARGO_BIN_EXE_gpurun").into(),
            jobs: AtomicUsize::new(0),
        };
        std::fs::write(host.path("gpurun.toml"), "").unwrap();
        assert!(host.command("gpusim").arg("init").args(cards).status().unwrap().success());
        host
    }

    /// Without the driver's delays.
    pub fn instant(self) -> Self {
        self.sim("set instant=1");
        self
    }

    /// Opens the host to other users, who may not be able to reach the checkout.
    pub fn shared(mut self) -> Self {
        let kit = self.path("kit");
        assert!(Command::new("cp").arg("-r").args([&self.driver, &kit]).status().unwrap().success());
        assert!(Command::new("cp").args([&self.binary, &kit]).status().unwrap().success());
        assert!(Command::new("chmod").args(["-R", "a+rX"]).arg(&kit).status().unwrap().success());
        std::fs::set_permissions(self.folder.path(), PermissionsExt::from_mode(0o1777)).unwrap();
        (self.binary, self.driver) = (kit.join("gpurun"), kit);
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, program: &str) -> Command {
        let search = [self.binary.parent().unwrap(), &self.driver].map(Path::to_owned).into_iter();
        let mut command = Command::new(program);
        command.env_clear().current_dir(self.folder.path());
        command.env(
            "PATH",
            std::env::join_paths(search.chain(std::env::split_paths(&std::env::var_os("PATH").unwrap()))).unwrap(),
        );
        command.env("LD_LIBRARY_PATH", &self.driver).env("SIM", &self.driver).env("GPUSIM", self.path("machine"));
        command.env("GPURUN_DIR", self.path("ledger")).env("CUDA_MPS_PIPE_DIRECTORY", self.path("mps"));
        command.env("XDG_STATE_HOME", self.path("state")).env("GPURUN_CONFIG", self.path("gpurun.toml"));
        command
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script]);
        command
    }

    pub fn spawn(&self, command: Command) -> Job {
        Job::spawn(command, &self.path(&format!("job-{}", self.jobs.fetch_add(1, Ordering::Relaxed))))
    }

    /// Starts one command, written as for the shell. The job's PID is the command's.
    pub fn start(&self, command: &str) -> Job {
        self.spawn(self.shell(&format!("exec env {command}")))
    }

    pub fn start_as(&self, user: u32, command: &str) -> Job {
        let mut shell = self.shell(&format!("umask 077; exec env {command}"));
        shell.uid(user).gid(user).env("XDG_STATE_HOME", self.path(&format!("state-{user}")));
        self.spawn(shell)
    }

    pub fn launch(&self, options: &str) -> Job {
        self.start(&format!("gpurun {options} {IDLE_JOB}"))
    }

    pub fn launch_as(&self, user: u32, options: &str) -> Job {
        self.start_as(user, &format!("gpurun {options} {IDLE_JOB}"))
    }

    /// A program that knows nothing of gpurun, once it has done `steps` on `gpu`.
    pub fn stranger(&self, gpu: usize, steps: &str) -> Job {
        self.start(&format!("CUDA_VISIBLE_DEVICES={} gpusim job {steps} say=running wait", self.uuid(gpu)))
            .until_running()
    }

    /// Runs a shell script to its end.
    #[track_caller]
    pub fn run(&self, script: &str) -> Outcome {
        self.spawn(self.shell(script)).finish()
    }

    /// The GPUs, by their numbers in the machine, that CUDA shows to a launch now; `None` if it would wait.
    #[track_caller]
    pub fn chosen(&self, options: &str) -> Option<Vec<usize>> {
        self.chosen_under("", options)
    }

    #[track_caller]
    pub fn chosen_under(&self, variables: &str, options: &str) -> Option<Vec<usize>> {
        let outcome = self.run(&format!("{variables} gpurun --no-wait {options} gpusim job devices"));
        (outcome.code != 124).then(|| super::devices(&outcome.succeeds().stdout))
    }

    #[track_caller]
    pub fn sim(&self, words: &str) -> String {
        let output = self.command("gpusim").args(words.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// A field of the machine, like `inits`, or of a GPU, like `0 free`.
    pub fn get(&self, field: &str) -> u64 {
        self.sim(&format!("get {field}")).parse().unwrap()
    }

    pub fn uuid(&self, gpu: usize) -> String {
        self.sim(&format!("get {gpu} uuid"))
    }

    #[track_caller]
    pub fn until_free(&self, gpu: usize, is_right: impl Fn(u64) -> bool) {
        let free = || self.get(&format!("{gpu} free"));
        assert!(super::eventually(|| is_right(free())), "GPU {gpu} stays at {} MiB free", free());
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run("gpurun status --json").succeeds().stdout).unwrap()
    }

    /// Each GPU's available MiB.
    #[track_caller]
    pub fn available(&self) -> Vec<u64> {
        self.run("gpurun status --free").succeeds().stdout.lines().map(|line| line.parse().unwrap()).collect()
    }

    fn files(&self, folder: &str, prefix: &str) -> Vec<PathBuf> {
        let entries = self.path(folder).read_dir().into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(|entry| entry.path())
            .collect()
    }

    pub fn claim_files(&self) -> Vec<PathBuf> {
        self.files("ledger", "claim-")
    }

    pub fn waiter_files(&self) -> Vec<PathBuf> {
        [self.files("ledger/queue", "0"), self.files("ledger/queue", "4")].concat()
    }

    #[track_caller]
    pub fn until_waiting(&self, count: usize) {
        until(&format!("{count} wait"), || self.waiter_files().len() == count);
    }

    /// The PIDs of this host's living processes that are wanted.
    pub fn processes(&self, is_wanted: impl Fn(u32) -> bool) -> Vec<u32> {
        let mark = format!("GPUSIM={}", self.path("machine").display());
        let is_ours = |pid: u32| read_of_process(pid, "environ").split('\0').any(|variable| variable == mark);
        let entries = std::fs::read_dir("/proc").unwrap().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| is_wanted(pid) && is_ours(pid)).collect()
    }

    /// The PIDs of this host's living helpers of that name.
    pub fn helpers(&self, name: &str) -> Vec<u32> {
        self.processes(|pid| read_of_process(pid, "comm").trim() == name)
    }

    #[track_caller]
    pub fn signal_helpers(&self, name: &str, signal: Signal) {
        let helpers = self.helpers(name);
        assert!(!helpers.is_empty(), "there is no {name}");
        helpers.into_iter().for_each(|pid| kill(Pid::from_raw(pid as i32), signal).unwrap());
    }

    /// Fills every GPU with memory that no process explains, or empties them all again.
    pub fn set_full(&self, is_full: bool) {
        for gpu in 0..self.get("cards") {
            self.sim(&format!("set {gpu} ghost={}", if is_full { self.get(&format!("{gpu} total")) } else { 0 }));
        }
    }

    /// Written by another process, since a test thread's open descriptor could keep it from running.
    pub fn script(&self, name: &str, content: &str) {
        let write =
            self.command("sh").args(["-c", r#"printf %s "$1" >"$0" && chmod 755 "$0""#, name, content]).status();
        assert!(write.unwrap().success());
    }
}

/// Empty once the process has gone.
fn read_of_process(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
}
