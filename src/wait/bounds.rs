//! Which GPUs this launch may use, and whether they can ever be enough.

use super::Wish;
use crate::error::{Error, Result};
use crate::gpu::visible::{self, Fence};
use crate::gpu::{Gpu, Snapshot, ids, slurm};
use crate::grant::{CLAIM, Uuid};
use crate::keeper::probe;
use crate::ledger::format::Kind;
use crate::ledger::{Claim, Entries};
use crate::request::Ids;
use crate::sys::process::our_uid;
use crate::sys::signals::Signals;
use crate::sys::startup::variable;
use crate::units::Moment;
use crate::view::reporter::Voice;

/// The claim that we draw on. tmux and sbatch copy environments, so the variable alone proves nothing.
pub fn parent(entries: &Entries) -> Option<&Claim> {
    let claim = entries.claim(variable(CLAIM)?.parse().ok()?)?;
    let is_same_job = slurm::job().is_none_or(|job| claim.record.slurm_job == Some(job));
    (claim.user == our_uid() && is_same_job && matches!(claim.record.kind, Kind::Job | Kind::Pick)).then_some(claim)
}

/// Worked out once: a card that is lost later must not shift the meaning of an inherited index.
pub fn fence(
    wish: &Wish<'_>,
    snapshot: &Snapshot,
    is_nested: bool,
    signals: &Signals,
    until: Moment,
    voice: &Voice,
) -> Result<Fence> {
    if !is_nested && !wish.ask.filter.only_is_explicit {
        slurm::check_entitled(signals, until)?;
    }
    if snapshot.gpus.is_empty() {
        return Err(Error::no_gpu("the NVIDIA driver shows no GPU")
            .hint("see nvidia-smi; start a container with --gpus all, a SLURM job with --gres"));
    }
    let fence = Fence::inherited(snapshot, || probe::inherited_view(signals, until))?;
    if wish.taken.is_empty() {
        fence
            .warning
            .iter()
            .chain(&visible::idle_selectors(&wish.ask.filter, snapshot))
            .for_each(|warning| voice.warn(warning));
    }
    Ok(fence)
}

/// Why `gpu` is out of bounds, if it is.
pub fn bar(wish: &Wish<'_>, fence: &Fence, parent: Option<&Claim>, gpu: &Gpu) -> Option<String> {
    let is_outside_parent = parent.is_some_and(|parent| parent.share_of(&gpu.uuid).is_none());
    (is_outside_parent.then(|| "outside the enclosing job's claim".to_owned()))
        .or_else(|| wish.taken.contains(&gpu.uuid).then(|| "held already".to_owned()))
        .or_else(|| fence.bars(gpu, &wish.ask.filter))
}

/// Refuses options that these GPUs cannot serve.
pub fn check_options(wish: &Wish<'_>, allowed: &[Uuid], snapshot: &Snapshot) -> Result<()> {
    let mut gpus = snapshot.gpus.iter().filter(|gpu| allowed.contains(&gpu.uuid));
    if wish.needs_keeper() && gpus.clone().any(|gpu| gpu.memory.is_unified) {
        return Err(Error::failed(
            "cannot hold memory on a GPU that shares the system's: that would starve the whole machine",
        )
        .hint("leave out the hold; other gpurun launches still respect the claim"));
    }
    if wish.ids == Ids::Index && gpus.any(|gpu| gpu.slice.is_some()) {
        return Err(ids::no_index("a MIG slice has none"));
    }
    Ok(())
}
