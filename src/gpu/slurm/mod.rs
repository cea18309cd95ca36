//! What SLURM has allocated to the job that we run in.

mod gres;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use itertools::Itertools;

use super::Snapshot;
use crate::error::{Error, Result};
use crate::grant::{CLAIM, Uuid};
use crate::request::{Size, WaitOptions};
use crate::sys::channel::Reply;
use crate::sys::helper::ask;
use crate::sys::signals::Signals;
use crate::sys::startup::variable;
use crate::units::Moment;

/// A busy controller must not hold up a launch.
const PATIENCE: Duration = Duration::from_secs(2);

/// Where the configuration is if `SLURM_CONF` does not say. The last is for a cluster that hands it out to its nodes.
const FOLDERS: [&str; 3] = ["/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf"];

pub fn job() -> Option<String> {
    variable("SLURM_JOB_ID").or_else(|| variable("SLURM_JOBID"))
}

pub fn has_allocation() -> bool {
    let counts = ["SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE"];
    job().is_some()
        && (listed_gpus().is_some() || counts.iter().any(|name| variable(name).is_some_and(|count| count != "0")))
}

/// The list of GPUs that we were given on this node.
///
/// Either of SLURM's lists may be about something else. sbatch copies the list of the step that it
/// was called from, and srun takes the batch host's list to every node. The count is always ours.
fn listed_gpus() -> Option<String> {
    let count = variable("SLURM_GPUS_ON_NODE").and_then(|count| count.parse::<usize>().ok());
    let is_one_node = variable("SLURM_JOB_NUM_NODES").as_deref() == Some("1");
    let is_from_sbatch = variable("ENVIRONMENT").as_deref() == Some("BATCH");
    match (variable("SLURM_STEP_GPUS"), variable("SLURM_JOB_GPUS")) {
        // A step with as many GPUs as its job has the same ones.
        (_, Some(whole_job)) if is_one_node && count == Some(whole_job.split(',').count()) => Some(whole_job),
        // A batch job that has GPUs has a list of its own.
        (Some(_), None) if is_from_sbatch && count.is_none() => None,
        // A step without GPUs, perhaps away from the batch host.
        (None, Some(_)) if !is_one_node && count.is_none() && variable("SLURM_STEP_ID").is_some() => None,
        (step, whole_job) => step.or(whole_job),
    }
}

/// The job's list, which is empty where only its length is known.
pub fn allocated() -> Option<String> {
    has_allocation().then(|| listed_gpus().unwrap_or_default())
}

/// The cards that SLURM's numbers stand for: a number is a position among those that `gres.conf` lists.
pub fn numbering(snapshot: &Snapshot) -> Option<Vec<Uuid>> {
    let known = || FOLDERS.iter().map(|folder| Path::new(folder).join("slurm.conf")).find(|file| file.exists());
    let slurm_conf = variable("SLURM_CONF").map(PathBuf::from).or_else(known)?;
    let gres_conf = std::fs::read_to_string(slurm_conf.with_file_name("gres.conf")).ok()?;
    let nodes = || std::fs::read_to_string(&slurm_conf).unwrap_or_default();
    let listed = gres::listed(&gres_conf, &variable("SLURMD_NODENAME")?, nodes)?;
    let position = |minor: u32| snapshot.minors.iter().position(|known| *known == Some(minor));
    let mut cards = listed.minors.into_iter().map(position).collect_vec();
    if listed.is_detected {
        // A card that does not answer has no known file, and so no known place.
        cards = cards.into_iter().collect::<Option<Vec<_>>>()?.into_iter().sorted().map(Some).collect();
    }
    // Where all the cards are listed and alike, every job without gpurun takes its number for `nvidia-smi`'s.
    // Following the files would put ours on their cards.
    let are_alike = snapshot.gpus.iter().filter_map(|gpu| gpu.name.as_ref()).all_equal();
    if (are_alike && cards.len() == snapshot.gpus.len()) || cards.iter().all(Option::is_none) {
        return None;
    }
    Some(cards.into_iter().map(|at| at.map_or(Uuid::unknown(u32::MAX), |at| snapshot.gpus[at].uuid.clone())).collect())
}

/// Refuses a job with no GPU allocation on a node whose GPUs SLURM hands out.
pub fn check_entitled(signals: &Signals, until: Moment) -> Result<()> {
    let (Some(_), false, Some(node)) = (job(), has_allocation(), variable("SLURMD_NODENAME")) else { return Ok(()) };
    if counts_of("gpu", &resources(&node, signals, until)?).is_empty() {
        return Ok(());
    }
    Err(Error::no_gpu("this SLURM job has no GPU allocation, and SLURM manages this node's GPUs")
        .hint("submit it with --gres=gpu:1, or name GPUs with --only to use them anyway"))
}

/// Lets a job on shards that names no size ask for their share, since the rest of the card is other jobs'.
pub fn fit_to_shards(options: &mut WaitOptions, signals: &Signals) -> Result<()> {
    let WaitOptions { request, timeout, .. } = options;
    if request.min_free.is_none() && !request.exclusive && variable(CLAIM).is_none() {
        let until = timeout.filter(|it| !it.is_zero()).map_or(Moment::NEVER, Moment::after);
        request.min_free = share_of_shards(signals, until)?;
    }
    Ok(())
}

/// The part of its card that a job's shards are. `None` also where the node's cards may have different numbers of them.
fn share_of_shards(signals: &Signals, until: Moment) -> Result<Option<Size>> {
    let ours = variable("SLURM_SHARDS_ON_NODE").and_then(|count| count.parse::<u64>().ok());
    let (Some(_), Some(ours @ 1..), Some(node)) = (job(), ours, variable("SLURMD_NODENAME")) else { return Ok(None) };
    let resources = resources(&node, signals, until)?;
    let (gpus, shards) = (counts_of("gpu", &resources), counts_of("shard", &resources));
    let ([gpus], [shards @ (1..)]) = (&gpus[..], &shards[..]) else { return Ok(None) };
    let cards = listed_gpus().map_or(1, |list| list.split(',').count() as u64);
    let millionths = ours.saturating_mul(*gpus).saturating_mul(1_000_000) / shards.saturating_mul(cards);
    Ok((1..1_000_000).contains(&millionths).then_some(Size::Millionths(millionths as u32)))
}

/// The count of each `NAME[:TYPE]:COUNT[(S:0-1)]` of that name.
fn counts_of(name: &str, resources: &str) -> Vec<u64> {
    let named = resources.split(',').filter(|resource| resource.split(':').next() == Some(name));
    named.map(|it| it.split('(').next().and_then(|it| it.rsplit(':').next()?.parse().ok()).unwrap_or(0)).collect()
}

/// The node's `Gres`, or nothing if SLURM does not say.
fn resources(node: &str, signals: &Signals, until: Moment) -> Result<String> {
    // Half of a short timeout is left for the launch itself.
    let patience = Moment::after(PATIENCE.min((until - Moment::now()) / 2));
    Ok(match ask(signals, patience, || ask_scontrol(node))? {
        Reply::Got(Some(resources)) => resources,
        _ => String::new(),
    })
}

fn ask_scontrol(node: &str) -> Option<String> {
    // The helper is killed when patience runs out; `timeout` then ends scontrol, if it is there.
    let limit = PATIENCE.as_secs().to_string();
    let show = ["show", "node", node];
    let output = Command::new("timeout")
        .args([&limit, "scontrol"])
        .args(show)
        .output()
        .or_else(|_| Command::new("scontrol").args(show).output());
    let text = String::from_utf8_lossy(&output.ok()?.stdout).into_owned();
    text.split_whitespace().find_map(|field| field.strip_prefix("Gres=")).map(str::to_owned)
}
