//! Which of the GPUs that qualify to take, and how much to promise on them.

use std::cmp::Reverse;

use itertools::Itertools;

use super::fit::Offer;
use super::verdict::Placement;
use crate::gpu::Snapshot;
use crate::request::Request;
use crate::units::Mib;

/// Sets are compared exhaustively among this many of the best candidates: 12,870 sets at most.
const COMPARED: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// Position in the snapshot.
    pub gpu: usize,
    pub offer: Offer,
    /// The requester has gathered it already.
    pub is_gathered: bool,
}

/// Best first.
pub fn rank(candidates: &mut [Candidate], request: &Request, snapshot: &Snapshot) {
    candidates.sort_by_key(|candidate| {
        let Offer { is_idle, available, .. } = candidate.offer;
        let fit = if request.pack { (is_idle, available.0) } else { (!is_idle, u64::MAX - available.0) };
        (!is_own(candidate), fit, snapshot.gpus[candidate.gpu].load.unwrap_or(100), candidate.gpu)
    });
}

fn is_own(candidate: &Candidate) -> bool {
    candidate.is_gathered || candidate.offer.is_reserved
}

/// `count` of the `ranked` candidates: one model where possible, then the best connected.
pub fn best_set(ranked: &[Candidate], count: usize, snapshot: &Snapshot) -> Vec<Candidate> {
    if count == 1 || count >= ranked.len() {
        return ranked.iter().take(count).copied().collect();
    }
    let model = |rank: usize| &snapshot.gpus[ranked[rank].gpu].name;
    let by_model = (0..ranked.len())
        .map(model)
        .unique()
        .map(|name| (0..ranked.len()).filter(|&rank| model(rank) == name).collect_vec());
    let mut pools: Vec<Vec<usize>> = by_model.filter(|pool| pool.len() >= count).collect();
    if pools.is_empty() {
        pools.push((0..ranked.len()).collect());
    }
    let link = |(&a, &b): (&usize, &usize)| {
        let (a, b) = (ranked[a].gpu, ranked[b].gpu);
        snapshot.links.get(a.min(b)).and_then(|row| row.get(a.max(b))).copied().unwrap_or(0)
    };
    let compared = if snapshot.links.is_empty() { count } else { COMPARED.max(count) };
    let sets = pools.into_iter().flat_map(|pool| pool.into_iter().take(compared).combinations(count));
    let best = sets.min_by_key(|set| {
        let own = set.iter().filter(|&&rank| is_own(&ranked[rank])).count();
        (Reverse(own), Reverse(set.iter().tuple_combinations().map(link).sum::<u32>()), set.clone())
    });
    best.unwrap_or_default().into_iter().map(|rank| ranked[rank]).collect()
}

/// In the order of the GPUs' indices.
pub fn promise(chosen: &[Candidate], request: &Request, snapshot: &Snapshot) -> Vec<Placement> {
    // A job gets one figure for all its GPUs, so more on some of them would be of no use to it.
    let everywhere: Option<Mib> = request.up_to.and_then(|most| {
        chosen.iter().map(|c| c.offer.available.min(most.on(snapshot.gpus[c.gpu].memory.total))).min()
    });
    let place = |&Candidate { gpu, offer, .. }: &Candidate| Placement {
        gpu,
        mib: if request.min_free.is_some() {
            offer.needed.max(everywhere.unwrap_or_default())
        } else {
            offer.available
        },
        whole: offer.whole,
        parent: offer.parent,
        available: offer.available,
    };
    chosen.iter().map(place).sorted_by_key(|placement| placement.gpu).collect()
}
