//! Which GPUs a launch may use: the inherited mask and SLURM's allocation, narrowed by the options.

use itertools::Itertools;

use super::{Fault, Gpu, Snapshot, mask, slurm};
use crate::error::{Error, Result};
use crate::grant::Uuid;
use crate::request::{Filter, Selector};
use crate::sys::startup::variable;
use crate::text::escape;

pub const MASK: &str = "CUDA_VISIBLE_DEVICES";
pub const ORDER: &str = "CUDA_DEVICE_ORDER";

/// The digits of the UUIDs that CUDA shows, in its order, or why it cannot be asked.
pub type CudaView = std::result::Result<Vec<String>, String>;

/// The limits that gpurun inherits.
#[derive(Clone, Debug, Default)]
pub struct VisibleGpus {
    /// Digits of UUIDs. `None` is no limit.
    inside: Option<Vec<String>>,
    /// The limit in words, for errors.
    pub described: Option<String>,
    pub warning: Option<String>,
}

impl VisibleGpus {
    /// `ask_cuda` is called only where NVML cannot tell which cards the mask means.
    pub fn inherited(snapshot: &Snapshot, ask_cuda: impl FnOnce() -> Result<CudaView>) -> Result<Self> {
        let mut visible = match std::env::var_os(MASK) {
            Some(mask) => Self::from_mask(&mask.to_string_lossy(), snapshot, ask_cuda)?,
            None => Self::default(),
        };
        // A script that unsets or overwrites the mask must not lead out of the allocation.
        let has_slices = snapshot.gpus.iter().any(|gpu| gpu.slice.is_some());
        if let Some(indices) = slurm::allocated_indices(accessible(snapshot).count()).filter(|_| !has_slices) {
            let allocated = snapshot.gpus.iter().filter(|gpu| indices.contains(&gpu.index) && visible.contains(gpu));
            let inside: Vec<String> = allocated.map(|gpu| gpu.uuid.digits()).collect();
            let allocation = format!("this SLURM job's allocation (GPU {})", indices.iter().join(","));
            if let (true, Some(mask)) = (inside.is_empty(), &visible.described) {
                return Err(Error::failed(format!("{mask} lies outside {allocation}"))
                    .hint(format!("leave {MASK} as SLURM sets it")));
            }
            visible.inside = Some(inside);
            visible.described = Some(allocation);
        }
        Ok(visible)
    }

    fn from_mask(mask: &str, snapshot: &Snapshot, ask_cuda: impl FnOnce() -> Result<CudaView>) -> Result<Self> {
        let described = format!("{MASK}=\"{}\"", escape(mask, 200));
        let devices: Vec<&Uuid> = accessible(snapshot).map(|gpu| &gpu.uuid).collect();
        let reading = mask::read(mask, &devices);
        let (inside, cut_at) = match doubt(mask, &reading, snapshot) {
            None => (reading.visible.iter().map(|&i| devices[i].digits()).collect(), reading.cut_at),
            Some(doubt) => {
                let inside = ask_cuda()?.map_err(|cause| {
                    Error::failed(format!("cannot tell which GPUs {described} means: {doubt}, and {cause}"))
                        .hint("name the GPUs by UUID, as `nvidia-smi -L` prints them")
                })?;
                let cut_at = mask::cut_at(mask, inside.len());
                (inside, cut_at)
            }
        };
        if inside.is_empty() {
            let why = if reading.has_duplicate { ", because it names one twice" } else { "" };
            return Err(Error::no_gpu(format!("{described} leaves no GPU visible{why}"))
                .hint(format!("unset {MASK}, or set it to indices or UUIDs from `nvidia-smi -L`")));
        }
        let warning = cut_at.map(|entry| {
            format!("CUDA reads {described} only up to \"{}\", which names no GPU here", escape(&entry, 60))
        });
        Ok(Self { inside: Some(inside), described: Some(described), warning })
    }

    pub fn contains(&self, gpu: &Gpu) -> bool {
        self.inside.as_ref().is_none_or(|inside| inside.contains(&gpu.uuid.digits()))
    }

    /// Why `gpu` is out of bounds, if it is.
    pub fn bars(&self, gpu: &Gpu, filter: &Filter) -> Option<String> {
        let is_model = |model: &String| {
            gpu.name.as_ref().is_some_and(|name| name.to_lowercase().contains(&model.trim().to_lowercase()))
        };
        if !self.contains(gpu) {
            Some(format!("outside {}", self.described.as_deref().unwrap_or(MASK)))
        } else if !filter.only.is_empty() && !filter.only.iter().any(|selector| selects(selector, gpu)) {
            Some(format!("not in --only {}", filter.only.iter().join(",")))
        } else if filter.exclude.iter().any(|selector| selects(selector, gpu)) {
            Some(format!("in --exclude {}", filter.exclude.iter().join(",")))
        } else {
            filter
                .model
                .as_ref()
                .filter(|model| !is_model(model))
                .map(|model| format!("not --model \"{}\"", escape(model, 60)))
        }
    }
}

fn accessible(snapshot: &Snapshot) -> impl Iterator<Item = &Gpu> {
    snapshot.gpus.iter().filter(|gpu| gpu.fault != Some(Fault::Denied))
}

/// Why only CUDA knows what `mask` means.
fn doubt(mask: &str, reading: &mask::Reading, snapshot: &Snapshot) -> Option<&'static str> {
    if mask::names_uuids(mask) {
        // The UUID of a card in MIG mode stands for one of its slices, and CUDA chooses which.
        return (reading.cut_at.is_some() && snapshot.gpus.iter().any(|gpu| gpu.slice.is_some()))
            .then_some("a GPU is in MIG mode");
    }
    // SLURM numbers in PCI order, though it does not tell CUDA so.
    if reading.visible.is_empty() || slurm::has_allocation() {
        return None;
    }
    let is_pci_order = snapshot.is_one_model() || variable(ORDER).as_deref() == Some("PCI_BUS_ID");
    snapshot.doubt_about_indices().or((!is_pci_order).then_some("the cards are of different models"))
}

fn selects(selector: &Selector, gpu: &Gpu) -> bool {
    match selector {
        Selector::Indices(range) => range.contains(&gpu.index),
        Selector::Prefix(prefix) => {
            let uuid = gpu.uuid.0.to_lowercase();
            gpu.uuid.is_known()
                && (uuid.starts_with(prefix) || uuid.get(4..).is_some_and(|digits| digits.starts_with(prefix)))
        }
    }
}

/// Entries of `--only` and `--exclude` that name nothing here, and may be slips of the keyboard.
pub fn idle_selectors(filter: &Filter, snapshot: &Snapshot) -> Vec<String> {
    let given = filter.only.iter().map(|s| ("--only", s)).chain(filter.exclude.iter().map(|s| ("--exclude", s)));
    given
        .filter(|(_, selector)| !snapshot.gpus.iter().any(|gpu| selects(selector, gpu)))
        .map(|(option, selector)| format!("{option} {selector} names no GPU here"))
        .collect()
}
