//! Which claim each process on a GPU belongs to.

use std::collections::HashMap;

use crate::gpu::{Gpu, Snapshot};
use crate::grant::{CLAIM, Id};
use crate::ledger::Claim;
use crate::sys::process::{lineage, started_with};

/// By PID, the claims that a process runs under, innermost first.
pub type Owners = HashMap<u32, Vec<Id>>;

pub fn find(snapshot: &Snapshot, claims: &[Claim]) -> Owners {
    // Taking a stranger's memory for a job's would hide what that job has yet to allocate.
    if !snapshot.pids_are_ours || claims.is_empty() {
        return Owners::new();
    }
    snapshot.gpus.iter().flat_map(Gpu::listed).map(|process| (process.pid, of(process.pid, claims))).collect()
}

/// `claims` are oldest first.
pub fn of(pid: u32, claims: &[Claim]) -> Vec<Id> {
    // A nested gpurun that was exec'd shares its parent's PID, and is the younger claim.
    let held_by =
        |ancestor: u32| claims.iter().rev().filter(move |claim| claim.pid == Some(ancestor)).map(|claim| claim.id);
    let by_descent: Vec<Id> = lineage(pid).flat_map(held_by).collect();
    if !by_descent.is_empty() {
        return by_descent;
    }
    // A descendant that has daemonised, or a process started after `pick --export`.
    let named = started_with(pid, CLAIM).and_then(|id| id.parse().ok());
    named.into_iter().filter(|&id| claims.iter().any(|claim| claim.id == id)).collect()
}
