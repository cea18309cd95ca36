//! `--notify`: the user's command, run when a job starts and when it has ended.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::record::{JobRecord, OsText};
use crate::sys::process::Identity;
use crate::units::Moment;

/// How long the command for the end waits for that of the start.
const PATIENCE: Duration = Duration::from_secs(10);
/// The shell changes folder, not we: the folder may be on a server that hangs.
const IN_FOLDER: &str = r#"cd -- "$1" 2>/dev/null; exec /bin/sh -c "$2""#;

#[derive(Default, Serialize, Deserialize)]
pub struct Notifier {
    command: Option<OsText>,
    at_start: Option<Identity>,
    #[serde(skip)]
    child: Option<Child>,
}

impl Notifier {
    pub fn new(command: Option<OsText>) -> Self {
        Self { command, ..Self::default() }
    }

    pub fn started(&mut self, job: &JobRecord) {
        self.child = self.run("start", job);
        self.at_start = self.child.as_ref().map(|child| Identity::of(child.id()));
    }

    /// Keeps the start's command from staying a zombie for as long as the job runs.
    pub fn reap(&mut self) {
        self.child.take_if(|child| !matches!(child.try_wait(), Ok(None)));
    }

    pub fn ended(mut self, job: &JobRecord) {
        self.at_start.inspect(|process| _ = process.wait_for_exit(Moment::after(PATIENCE)));
        self.reap();
        self.run("end", job);
    }

    /// Its output goes where ours does, which for a detached job is the log.
    fn run(&self, event: &str, job: &JobRecord) -> Option<Child> {
        let (text, mut shell) = (self.command.as_ref()?, Command::new("/bin/sh"));
        let folder = job.folder.as_ref().map_or("/".as_ref(), OsText::as_os_str);
        shell.args(["-c", IN_FOLDER, "sh"]).args([folder, text.as_os_str()]).stdin(Stdio::null());
        shell.env("GPURUN_EVENT", event).env("GPURUN_JOB", job.id.to_string()).env("GPURUN_NAME", &job.name);
        shell.env("GPURUN_LOG", job.log.as_ref().map(OsText::as_os_str).unwrap_or_default());
        match job.has_ended() {
            true => shell.env("GPURUN_STATUS", job.status.map(|status| status.to_string()).unwrap_or_default()),
            false => shell.env_remove("GPURUN_STATUS"),
        };
        shell.spawn().ok()
    }
}
