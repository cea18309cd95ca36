//! A GPU's memory, also where NVML's figures are missing or are not the GPU's alone.

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::kernel::Kernel;
use super::raw::{self, List};
use crate::gpu::Memory;
use crate::units::Mib;

/// Chips whose GPU has no memory of its own. Some drivers give figures for it all the same.
const INTEGRATED: [&str; 3] = ["GB10", "Thor", "Orin"];
/// Chips whose GPU memory Linux may manage as a NUMA node.
const COHERENT: [&str; 3] = ["GH200", "GB200", "GB300"];

pub enum Source {
    Own,
    System,
    /// Linux keeps cached files there, until the driver asks for the room.
    NumaNode(u32),
    SharedWithWindows,
    /// That of a MIG GPU instance, which NVML shows in full for each of its compute instances.
    Instance {
        id: u32,
        siblings: Vec<Device<'static>>,
    },
}

impl Source {
    /// For a whole card.
    pub fn of(device: &Device<'_>, name: &str, kernel: Kernel) -> Self {
        let is_any = |chips: [&str; 3]| name.split_whitespace().any(|word| chips.contains(&word));
        match kernel {
            Kernel::Wsl => Self::SharedWithWindows,
            _ if is_any(INTEGRATED) => Self::System,
            _ if is_any(COHERENT) => device.numa_node_id().map_or(Self::Own, Self::NumaNode),
            _ => Self::Own,
        }
    }

    pub fn read(&self, device: &Device<'_>) -> Result<Memory, NvmlError> {
        // Also where the figures are not used, this shows whether the GPU still answers.
        let memory = match raw::memory(device) {
            Err(NvmlError::NotSupported) => return system(),
            memory => memory?,
        };
        Ok(match self {
            Self::Own => memory,
            Self::System => system()?,
            Self::NumaNode(node) => {
                let free = (memory.free + cached_on(*node).unwrap_or_default()).min(memory.usable());
                Memory { free, is_used_by_system: true, ..memory }
            }
            Self::SharedWithWindows => Memory { is_used_by_system: true, ..memory },
            Self::Instance { id, siblings } if siblings.is_empty() => Memory { instance: Some(*id), ..memory },
            Self::Instance { id, siblings } => {
                let others: Vec<Mib> = siblings.iter().map(listed_on).collect();
                Memory { instance: Some(*id), ..equal_part(memory, listed_on(device), &others) }
            }
        })
    }
}

fn listed_on(device: &Device<'_>) -> Mib {
    raw::processes(device, List::Compute).unwrap_or_default().into_iter().filter_map(|(_, used)| used).sum()
}

/// The part of `whole` for one that uses `own`. What is free is divided by what each has left of its part.
fn equal_part(whole: Memory, own: Mib, others: &[Mib]) -> Memory {
    let part = |amount: Mib| Mib(amount.0 / (others.len() as u64 + 1));
    let memory = Memory { total: part(whole.total), reserved: whole.reserved.map(part), ..whole };
    let left = |used: &Mib| memory.usable() - *used;
    let all_left: Mib = others.iter().chain([&own]).map(left).sum();
    Memory { free: Mib(left(&own).0 * whole.free.min(all_left).0 / all_left.0.max(1)), ..memory }
}

fn system() -> Result<Memory, NvmlError> {
    let text = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let (total, free) = field(&text, "MemTotal:").zip(field(&text, "MemAvailable:")).ok_or(NvmlError::NotSupported)?;
    Ok(Memory { total, reserved: Some(Mib::ZERO), free, is_unified: true, is_used_by_system: true, instance: None })
}

/// Cached files that can be dropped at once.
fn cached_on(node: u32) -> Option<Mib> {
    let text = std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/meminfo")).ok()?;
    let sum = |keys: [&str; 2]| keys.into_iter().map(|key| field(&text, key)).sum::<Option<Mib>>();
    Some(sum(["Active(file):", "Inactive(file):"])? - sum(["Dirty:", "Writeback:"])?)
}

fn field(meminfo: &str, key: &str) -> Option<Mib> {
    let kib: u64 = meminfo.split_whitespace().skip_while(|word| *word != key).nth(1)?.parse().ok()?;
    Some(Mib(kib / 1024))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each of three compute instances has free, where their GPU instance has 3000 MiB.
    fn parts(used: [u64; 3], unlisted: u64) -> [u64; 3] {
        let free = Mib(3000 - used.iter().sum::<u64>() - unlisted);
        let whole = Memory { total: Mib(3000), free, ..Memory::default() };
        [0, 1, 2].map(|at| equal_part(whole, Mib(used[at]), &[1, 2].map(|next| Mib(used[(at + next) % 3]))).free.0)
    }

    #[test]
    fn the_parts_never_have_more_free_than_the_whole() {
        assert_eq!(parts([400, 0, 1000], 0), [600, 1000, 0]);
        assert_eq!(parts([2000, 0, 0], 0), [0, 500, 500]);
        assert_eq!(parts([0, 0, 0], 300), [900, 900, 900]);
        assert_eq!(parts([1000, 1000, 1000], 0), [0, 0, 0]);
    }
}
