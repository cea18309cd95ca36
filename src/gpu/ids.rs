//! How to name granted GPUs so that CUDA finds those very cards.

use itertools::Itertools;

use super::visible::CudaView;
use super::{Gpu, Snapshot};
use crate::error::{Error, Result};
use crate::request::Ids;

pub fn uuids(gpus: &[&Gpu]) -> String {
    gpus.iter().map(|gpu| &gpu.uuid.0).join(",")
}

/// The value for `CUDA_VISIBLE_DEVICES`.
///
/// `in_pci_order` says that `CUDA_DEVICE_ORDER` will be set beside it. `ask_cuda` lists all devices
/// in that order, and is called only for indices that are wanted although NVML's are in doubt.
pub fn mask_for(
    kind: Ids,
    gpus: &[&Gpu],
    snapshot: &Snapshot,
    in_pci_order: bool,
    ask_cuda: impl FnOnce() -> Result<CudaView>,
) -> Result<String> {
    let indices = || gpus.iter().map(|gpu| gpu.index).join(",");
    match (kind, snapshot.doubt_about_indices()) {
        (Ids::Auto, None) if in_pci_order || snapshot.is_one_model() => Ok(indices()),
        (Ids::Auto | Ids::Uuid, _) => Ok(uuids(gpus)),
        (Ids::Index, None) => Ok(indices()),
        (Ids::Index, Some(doubt)) => {
            let listed = ask_cuda()?.unwrap_or_default();
            let positions: Option<Vec<usize>> =
                gpus.iter().map(|gpu| listed.iter().position(|digits| *digits == gpu.uuid.digits())).collect();
            positions.map(|positions| positions.iter().join(",")).ok_or_else(|| no_index(doubt))
        }
    }
}

pub fn no_index(doubt: &str) -> Error {
    Error::failed(format!("--ids index cannot name the GPU for certain, because {doubt}"))
        .hint("use --ids uuid or --ids auto")
}
