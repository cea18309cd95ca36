//! How to name granted GPUs so that CUDA finds those very cards.

use itertools::Itertools;

use super::visible::CudaView;
use super::{Fault, Gpu, Snapshot, major};
use crate::error::{Error, ErrorKind, Result};
use crate::request::Ids;

/// The first driver that shows a process anything else beside a MIG slice.
const SHOWS_SEVERAL_SLICES: u32 = 570;

pub fn uuids(gpus: &[&Gpu]) -> String {
    gpus.iter().map(|gpu| &gpu.uuid.0).join(",")
}

/// The value for `CUDA_VISIBLE_DEVICES`.
///
/// `in_pci_order` says that `CUDA_DEVICE_ORDER` will be set beside it. `ask_cuda` lists all devices
/// in that order, and is called only where NVML's indices are in doubt.
pub fn mask_for(
    kind: Ids,
    gpus: &[&Gpu],
    snapshot: &Snapshot,
    in_pci_order: bool,
    ask_cuda: impl FnOnce() -> Result<CudaView>,
) -> Result<String> {
    check_shown_together(gpus, snapshot)?;
    let last = gpus.iter().map(|gpu| gpu.index).max().unwrap_or_default();
    let indices = || gpus.iter().map(|gpu| gpu.index).join(",");
    let cudas_indices = || -> Result<Option<String>> {
        let listed = ask_cuda()?.unwrap_or_default();
        let positions = gpus.iter().map(|gpu| listed.iter().position(|digits| *digits == gpu.uuid.digits()));
        Ok(positions.collect::<Option<Vec<usize>>>().map(|positions| positions.iter().join(",")))
    };
    let has_order = in_pci_order || snapshot.is_one_model();
    match (kind, snapshot.doubt_about_indices(last)) {
        (Ids::Index, None) => Ok(indices()),
        (Ids::Index, Some(doubt)) => cudas_indices()?.ok_or_else(|| no_index(doubt)),
        (Ids::Auto, None) if has_order => Ok(indices()),
        (Ids::Auto, Some(_)) if has_order && !snapshot.has_mig() && snapshot.foreign_mps_server.is_none() => {
            // A GPU that comes back would move the job's later processes to another card.
            let may_return = |gpu: &Gpu| matches!(gpu.fault, Some(Fault::NeedsReset | Fault::Unreadable(_)));
            let may_shift = snapshot.gpus.iter().any(|gpu| gpu.index < last && may_return(gpu));
            match cudas_indices() {
                Ok(Some(cudas)) if !may_shift || cudas == indices() => Ok(cudas),
                Err(error) if matches!(error.kind, ErrorKind::Signal(_)) => Err(error),
                _ => Ok(uuids(gpus)),
            }
        }
        (Ids::Auto | Ids::Uuid, _) => Ok(uuids(gpus)),
    }
}

/// Whether CUDA shows a process nothing beside `gpu`.
pub fn is_shown_alone(gpu: &Gpu, snapshot: &Snapshot) -> bool {
    gpu.slice.is_some() && major(snapshot.driver.as_deref()).is_some_and(|major| major < SHOWS_SEVERAL_SLICES)
}

/// Why CUDA would show one process only some of `gpus`, if it would.
pub fn why_not_together(gpus: &[&Gpu], snapshot: &Snapshot) -> Option<String> {
    if gpus.len() > 1 && gpus.iter().any(|gpu| is_shown_alone(gpu, snapshot)) {
        return Some(format!(
            "before driver {SHOWS_SEVERAL_SLICES}, CUDA shows a process one MIG slice and nothing beside it"
        ));
    }
    let has_siblings = !gpus.iter().filter_map(|gpu| Some((gpu.index, gpu.memory.instance?))).all_unique();
    has_siblings.then(|| "CUDA shows a process only one compute instance of a MIG GPU instance".to_owned())
}

/// Fails if CUDA would show one process only some of `gpus`.
fn check_shown_together(gpus: &[&Gpu], snapshot: &Snapshot) -> Result<()> {
    let Some(why) = why_not_together(gpus, snapshot) else { return Ok(()) };
    let labels = gpus.iter().map(|gpu| gpu.label()).join(",");
    Err(Error::failed(format!("one job cannot use GPUs {labels}: {why}"))
        .hint("start a gpurun for each slice, or name GPUs that go together with --only"))
}

pub fn no_index(doubt: &str) -> Error {
    Error::failed(format!("--ids index cannot name the GPU for certain, because {doubt}"))
        .hint("use --ids uuid or --ids auto")
}
