//! A request that can never be met, with the numbers and a way out.

use itertools::Itertools;

use crate::error::Error;
use crate::gpu::nvidia::nvml::LOST_HINT;
use crate::gpu::{Gpu, Snapshot};
use crate::policy::never::Never;
use crate::request::Quota;
use crate::text::{escape, plural};

/// `bars` says for each GPU why it is out of bounds, if it is.
pub fn explain(never: &Never, snapshot: &Snapshot, bars: &[Option<String>], is_nested: bool) -> Error {
    let outside_hint = "ask for more in the outer gpurun, or unset GPURUN_CLAIM and CUDA_VISIBLE_DEVICES to queue for what the outer one leaves";
    match never {
        Never::TooFew { present, needed } => {
            let barred =
                snapshot.gpus.iter().zip(bars).filter_map(|(gpu, bar)| Some((bar.as_ref()?, gpu))).into_group_map();
            let groups = barred.into_iter().sorted_by_key(|(_, gpus)| (gpus[0].index, gpus[0].slice));
            let why = groups.map(|(bar, gpus)| format!("; {} {bar}", subject(&gpus))).join("");
            let models = snapshot.gpus.iter().filter_map(|gpu| gpu.name.as_deref()).counts().into_iter().sorted();
            let here = models.map(|(name, count)| format!("{count} × {}", escape(name, 60))).join(", ");
            let message = match present {
                0 => format!("no GPU here may be used{why}"),
                _ => format!("{needed} GPUs are needed, but only {present} can ever be had{why}"),
            };
            Error::failed(message).hint(match present {
                _ if is_nested => outside_hint.to_owned(),
                0 => format!("this machine has {here}"),
                _ => format!("ask for --gpus {present}, or --gpus all"),
            })
        }
        Never::Faulty { faulty, healthy, needed } => {
            let gpus = faulty.iter().map(|&gpu| &snapshot.gpus[gpu]);
            let faults = gpus.filter_map(|gpu| Some(format!("GPU {} {}", gpu.label(), gpu.fault.as_ref()?))).join("; ");
            match healthy {
                0 => Error::no_gpu(format!("no GPU is usable: {faults}")).hint(LOST_HINT),
                _ => Error::failed(format!("{needed} GPUs are needed, but only {healthy} can be used: {faults}"))
                    .hint(format!("ask for --gpus {healthy}")),
            }
        }
        Never::TooLarge { size, largest, .. } if is_nested => Error::failed(format!(
            "the enclosing job's claim can never cover {size}; it has {largest} ({} MiB)",
            largest.0
        ))
        .hint(outside_hint),
        Never::TooLarge { size, largest, fitting: 0, .. } => Error::failed(format!(
            "no GPU here can ever have {size} free; the largest offers {largest} ({} MiB)",
            largest.0
        ))
        .hint("for a whole card, leave out --min-free"),
        Never::TooLarge { size, fitting, needed, .. } => Error::failed(format!(
            "{needed} GPUs are needed, but only {} can ever have {size} free",
            plural(*fitting, "GPU")
        ))
        .hint(format!("ask for --gpus {fitting}, or for less memory")),
        Never::LoadUnknown { gpu } => Error::failed(format!(
            "--max-util cannot be checked: GPU {} does not report its load",
            snapshot.gpus[*gpu].label()
        ))
        .hint("leave out --max-util, and unset GPURUN_MAX_UTIL"),
        Never::Apart { why, together, needed } => {
            Error::failed(format!("{needed} GPUs are needed, but one job can have only {together}: {why}"))
                .hint(format!("ask for --gpus {together}, or start a gpurun for each slice"))
        }
        Never::ParentIsShared => Error::failed("--exclusive can never be met inside a job that shares its GPU")
            .hint("give --exclusive to the outer gpurun too"),
        Never::OverQuota { needed, quota } => {
            Error::failed(format!("{needed} GPUs are needed, which {quota} can never allow")).hint(match quota {
                Quota::Own(gpus) => format!("ask for --gpus {gpus}, or raise --quota"),
                Quota::Machine(gpus) => format!("ask for --gpus {gpus}; no option raises the machine's quota"),
            })
        }
    }
}

/// Adds to what `explain` has said that the `excluded` GPUs would have done. `bar` says who excludes them.
pub fn blame_settings(mut error: Error, never: &Never, excluded: &[&Gpu], bar: &str) -> Error {
    if !matches!(never, Never::TooFew { .. }) {
        error.message =
            format!("{}; {} {bar}", error.message.replace("no GPU here", "no other GPU"), subject(excluded));
    }
    error.hint("no option overrides the machine's settings; ask for other GPUs, or ask its administrator")
}

fn subject(gpus: &[&Gpu]) -> String {
    let labels = gpus.iter().map(|gpu| gpu.label()).join(",");
    if gpus.len() == 1 { format!("GPU {labels} is") } else { format!("GPUs {labels} are") }
}
