//! What SLURM has allocated to the job that we run in.

use std::process::Command;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::sys::helper::{Reply, ask};
use crate::sys::signals::Signals;
use crate::sys::startup::variable;
use crate::units::Moment;

/// A busy controller must not hold up a launch.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn job() -> Option<String> {
    variable("SLURM_JOB_ID").or_else(|| variable("SLURM_JOBID"))
}

pub fn has_allocation() -> bool {
    let signs = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE"];
    job().is_some()
        && signs.iter().any(|name| variable(name).is_some_and(|value| name.ends_with("GPUS") || value != "0"))
}

/// The allocated GPUs' indices, where `visible` GPUs show that nothing hides the node's others.
///
/// Device cgroups leave only the allocation visible and number it from 0, while SLURM's variables
/// keep the node's numbers. Those then say nothing about what is visible.
pub fn allocated_indices(visible: usize) -> Option<Vec<u32>> {
    let indices = |name: &str| -> Option<Vec<u32>> {
        variable(name)?.split(',').map(|index| index.trim().parse().ok()).collect()
    };
    job()?;
    let (step, whole_job) = (indices("SLURM_STEP_GPUS"), indices("SLURM_JOB_GPUS"));
    let most = [&step, &whole_job].into_iter().flatten().map(Vec::len).max()?;
    step.or(whole_job).filter(|indices| visible > most && indices.iter().all(|&index| (index as usize) < visible))
}

/// Refuses a job with no GPU allocation on a node whose GPUs SLURM hands out.
pub fn check_entitled(signals: &Signals, until: Moment) -> Result<()> {
    let (Some(_), false, Some(node)) = (job(), has_allocation(), variable("SLURMD_NODENAME")) else { return Ok(()) };
    // Half of a short timeout is left for the launch itself.
    let patience = Moment::after(PATIENCE.min((until - Moment::now()) / 2));
    match ask(signals, patience, || manages_gpus(&node))? {
        Reply::Got(true) => {
            Err(Error::no_gpu("this SLURM job has no GPU allocation, and SLURM manages this node's GPUs")
                .hint("submit it with --gres=gpu:1, or name GPUs with --only to use them anyway"))
        }
        _ => Ok(()),
    }
}

fn manages_gpus(node: &str) -> bool {
    // The helper is killed when patience runs out; `timeout` then ends scontrol, if it is there.
    let limit = PATIENCE.as_secs().to_string();
    let show = ["show", "node", node];
    let output = Command::new("timeout")
        .args([&limit, "scontrol"])
        .args(show)
        .output()
        .or_else(|_| Command::new("scontrol").args(show).output());
    output.is_ok_and(|output| {
        let text = String::from_utf8_lossy(&output.stdout);
        let resources = text.split_whitespace().find_map(|field| field.strip_prefix("Gres=")).unwrap_or("");
        resources.split(',').any(|resource| resource.split(':').next() == Some("gpu"))
    })
}
