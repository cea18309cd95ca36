//! Which GPUs this launch may use, and whether they can ever be enough.

use super::ClaimSpec;
use crate::error::{Error, Result};
use crate::gpu::visible::{self, VisibleGpus};
use crate::gpu::{Gpu, Snapshot, ids, slurm};
use crate::grant::{CLAIM, Uuid};
use crate::keeper::probe;
use crate::ledger::format::ClaimKind;
use crate::ledger::{Claim, Entries};
use crate::request::Ids;
use crate::sys::process::our_uid;
use crate::sys::signals::Signals;
use crate::sys::startup::variable;
use crate::units::Moment;
use crate::view::reporter::Reporter;

/// The claim that we draw on. tmux and sbatch copy environments, so the variable alone proves nothing.
pub fn parent(entries: &Entries) -> Option<&Claim> {
    let claim = entries.claim(variable(CLAIM)?.parse().ok()?)?;
    let is_same_job = slurm::job().is_none_or(|job| claim.record.slurm_job == Some(job));
    (claim.user == our_uid() && is_same_job && matches!(claim.record.kind, ClaimKind::Job | ClaimKind::Pick))
        .then_some(claim)
}

/// Worked out once: a card that is lost later must not shift the meaning of an inherited index.
pub fn fence(
    spec: &ClaimSpec<'_>,
    snapshot: &Snapshot,
    is_nested: bool,
    signals: &Signals,
    until: Moment,
    reporter: &Reporter,
) -> Result<VisibleGpus> {
    if !is_nested && !spec.options.filter.only_is_explicit {
        slurm::check_entitled(signals, until)?;
    }
    if snapshot.gpus.is_empty() {
        return Err(Error::no_gpu("the NVIDIA driver shows no GPU")
            .hint("see nvidia-smi; start a container with --gpus all, a SLURM job with --gres"));
    }
    let fence = VisibleGpus::inherited(snapshot, || probe::inherited_view(signals, until))?;
    if spec.taken.is_empty() {
        fence
            .warning
            .iter()
            .chain(&visible::idle_selectors(&spec.options.filter, snapshot))
            .for_each(|warning| reporter.warn(warning));
    }
    Ok(fence)
}

/// Why `gpu` is out of bounds, if it is.
pub fn bar(spec: &ClaimSpec<'_>, fence: &VisibleGpus, parent: Option<&Claim>, gpu: &Gpu) -> Option<String> {
    let is_outside_parent = parent.is_some_and(|parent| parent.share_of(&gpu.uuid).is_none());
    (is_outside_parent.then(|| "outside the enclosing job's claim".to_owned()))
        .or_else(|| spec.taken.contains(&gpu.uuid).then(|| "held already".to_owned()))
        .or_else(|| fence.bars(gpu, &spec.options.filter))
}

/// Refuses options that these GPUs cannot serve.
pub fn check_options(spec: &ClaimSpec<'_>, allowed: &[Uuid], snapshot: &Snapshot) -> Result<()> {
    let mut gpus = snapshot.gpus.iter().filter(|gpu| allowed.contains(&gpu.uuid));
    if spec.needs_keeper() && gpus.clone().any(|gpu| gpu.memory.is_unified) {
        return Err(Error::failed(
            "cannot hold memory on a GPU that shares the system's: that would starve the whole machine",
        )
        .hint("leave out the hold; other gpurun launches still respect the claim"));
    }
    if spec.ids == Ids::Index && gpus.any(|gpu| gpu.slice.is_some()) {
        return Err(ids::no_index("a MIG slice has none"));
    }
    Ok(())
}
