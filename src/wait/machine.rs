//! What the machine's settings mean for the GPUs and processes of one snapshot.

use crate::gpu::visible::VisibleGpus;
use crate::gpu::{Gpu, Process, Role, Snapshot};
use crate::ledger::Entries;
use crate::owners::Owners;
use crate::request::Filter;
use crate::settings::Settings;
use crate::sys::process;

/// Tells the policy, through `entries`, which GPUs are excluded and which processes are ignored.
pub fn apply_settings(settings: &Settings, snapshot: &Snapshot, owners: &Owners, entries: &mut Entries) {
    let excluded = snapshot.gpus.iter().filter(|gpu| excludes(settings, gpu));
    entries.excluded = excluded.map(|gpu| gpu.uuid.clone()).collect();
    let is_ignored = |process: &&Process| {
        process.role != Role::MpsServer
            && owners.get(&process.pid).is_none_or(Vec::is_empty)
            && process::name(process.pid).is_some_and(|name| settings.ignores(&name))
    };
    let listed = snapshot.gpus.iter().flat_map(Gpu::listed);
    let named = listed.filter(|_| snapshot.pids_are_ours && !settings.ignore.is_empty());
    entries.ignored = named.filter(is_ignored).map(|process| process.pid).collect();
}

pub fn excludes(settings: &Settings, gpu: &Gpu) -> bool {
    let filter = Filter { exclude: settings.exclude.clone(), ..Filter::default() };
    VisibleGpus::default().bars(gpu, &filter).is_some()
}
