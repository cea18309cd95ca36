//! Which GPUs this launch may use, and whether they can ever be enough.

use super::context::Context;
use super::delay::{Attempt, Delay};
use super::spec::ClaimSpec;
use crate::error::{Error, Result};
use crate::gpu::visible::{self, VisibleGpus};
use crate::gpu::{Fault, Gpu, Snapshot, ids, slurm};
use crate::grant::{CLAIM, Id, Uuid};
use crate::keeper::probe;
use crate::ledger::Claim;
use crate::ledger::format::ClaimKind;
use crate::policy::never::{self, Never};
use crate::request::Ids;
use crate::sys::startup::variable;
use crate::sys::user::our_uid;
use crate::view;

pub struct Bounds {
    /// Why each GPU is out of bounds, if it is.
    pub bars: Vec<Option<String>>,
    pub allowed: Vec<Uuid>,
}

impl Bounds {
    /// Fails if no amount of waiting would do. One who `has_waited` gives a lost GPU time to return.
    pub fn check(
        spec: &ClaimSpec<'_>,
        visible: &VisibleGpus,
        parent: Option<&Claim>,
        snapshot: &Snapshot,
        has_waited: bool,
    ) -> Attempt<Self> {
        let bars: Vec<Option<String>> = snapshot.gpus.iter().map(|gpu| bar(spec, visible, parent, gpu)).collect();
        let allowed: Vec<Uuid> =
            snapshot.gpus.iter().zip(&bars).filter(|(_, bar)| bar.is_none()).map(|(gpu, _)| gpu.uuid.clone()).collect();
        if let Err(never) = never::check(&spec.options.request, &allowed, parent, snapshot) {
            let error = view::never::explain(&never, snapshot, &bars, parent.is_some());
            let is_unreadable = snapshot.gpus.iter().any(|gpu| matches!(gpu.fault, Some(Fault::Unreadable(_))));
            let may_pass = is_unreadable || (has_waited && !matches!(never, Never::TooLarge { .. }));
            return Err(if may_pass { Delay::Passing(error).into() } else { error.into() });
        }
        check_options(spec, &allowed, snapshot)?;
        Ok(Self { bars, allowed })
    }
}

/// The claim that we draw on. tmux and sbatch copy environments, so the variable alone proves nothing.
pub fn parent(claims: &[Claim]) -> Option<&Claim> {
    let id: Id = variable(CLAIM)?.parse().ok()?;
    let claim = claims.iter().find(|claim| claim.id == id)?;
    let is_same_job = slurm::job().is_none_or(|job| claim.record.slurm_job == Some(job));
    let can_lend = matches!(claim.record.kind, ClaimKind::Job | ClaimKind::Pick);
    (claim.user == our_uid() && is_same_job && can_lend).then_some(claim)
}

/// The limits that this launch inherits.
pub fn inherited(cx: Context<'_>, snapshot: &Snapshot, is_nested: bool) -> Result<VisibleGpus> {
    let (filter, until) = (&cx.spec.options.filter, cx.spec.patience());
    if !is_nested && !filter.only_is_explicit {
        slurm::check_entitled(cx.signals, until)?;
    }
    if snapshot.gpus.is_empty() {
        return Err(Error::no_gpu("the NVIDIA driver shows no GPU")
            .hint("see nvidia-smi; start a container with --gpus all, a SLURM job with --gres"));
    }
    let visible = VisibleGpus::inherited(snapshot, || probe::inherited_view(cx.signals, until))?;
    if cx.spec.taken.is_empty() {
        for warning in visible.warning.iter().chain(&visible::idle_selectors(filter, snapshot)) {
            cx.reporter.warn(warning);
        }
    }
    Ok(visible)
}

/// Why `gpu` is out of bounds, if it is.
fn bar(spec: &ClaimSpec<'_>, visible: &VisibleGpus, parent: Option<&Claim>, gpu: &Gpu) -> Option<String> {
    let is_outside_parent = parent.is_some_and(|parent| parent.share_of(&gpu.uuid).is_none());
    (is_outside_parent.then(|| "outside the enclosing job's claim".to_owned()))
        .or_else(|| spec.taken.contains(&gpu.uuid).then(|| "held already".to_owned()))
        .or_else(|| visible.bars(gpu, &spec.options.filter))
}

/// Refuses options that these GPUs cannot serve.
fn check_options(spec: &ClaimSpec<'_>, allowed: &[Uuid], snapshot: &Snapshot) -> Result<()> {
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
