//! Users and processes by name.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use nix::unistd::{Uid, User};

use crate::sys::channel::Reply;
use crate::sys::helper;
use crate::sys::process;
use crate::sys::signals::Signals;
use crate::text::escape;
use crate::units::Moment;

/// A directory server that is down must not hold up a launch or its timeout.
const PATIENCE: Duration = Duration::from_millis(200);

static KNOWN: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());

pub struct Names<'a> {
    signals: &'a Signals,
}

impl<'a> Names<'a> {
    pub fn new(signals: &'a Signals) -> Self {
        Self { signals }
    }

    /// The number, where there is no name.
    pub fn user(&self, uid: u32) -> String {
        let Ok(mut known) = KNOWN.lock() else { return uid.to_string() };
        let look_up = || {
            local_user(uid)
                .or_else(|| self.directory_user(uid))
                .map_or_else(|| uid.to_string(), |name| escape(&name, 32))
        };
        known.entry(uid).or_insert_with(look_up).clone()
    }

    fn directory_user(&self, uid: u32) -> Option<String> {
        let ask = || User::from_uid(Uid::from_raw(uid)).ok().flatten().map(|user| user.name);
        match helper::ask(self.signals, Moment::after(PATIENCE), ask) {
            Ok(Reply::Got(name)) => name,
            _ => None,
        }
    }

    /// For instance `alice's python (PID 4121)`.
    pub fn process(&self, pid: u32) -> String {
        match process::owner(pid).zip(process::name(pid)) {
            Some((owner, name)) => self.job(owner.uid, &name, Some(pid)),
            None => format!("PID {pid}"),
        }
    }

    pub fn job(&self, uid: u32, name: &str, pid: Option<u32>) -> String {
        format!(
            "{}'s {}{}",
            self.user(uid),
            escape(name, 32),
            pid.map(|pid| format!(" (PID {pid})")).unwrap_or_default()
        )
    }
}

fn local_user(uid: u32) -> Option<String> {
    let (users, wanted) = (std::fs::read_to_string("/etc/passwd").ok()?, uid.to_string());
    users.lines().find(|line| line.split(':').nth(2) == Some(&wanted))?.split(':').next().map(str::to_owned)
}
