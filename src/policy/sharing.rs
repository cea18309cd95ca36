//! How many of a job's ranks go on each GPU, where their request lets them share a card.

use super::choose::{self, Candidate};
use super::fit::Offer;
use super::verdict::{Obstacle, Placement, Reason};
use crate::gpu::Snapshot;
use crate::request::Request;
use crate::units::Mib;

/// How many of the request's ranks an offer has room for. A request that is not for ranks counts as one.
pub fn room_for(offer: &Offer, request: &Request) -> usize {
    if offer.whole { 1 } else { request.ranks_in(offer.available, offer.needed) }
}

/// How many GPUs each rank could have of `candidates`.
pub fn for_each_rank(candidates: &[Candidate], request: &Request) -> usize {
    candidates.iter().map(|candidate| room_for(&candidate.offer, request)).sum::<usize>() / request.count.ranks()
}

/// Gives every rank `each` of the `ranked` candidates, as if the ranks had come one by one. In the order of the GPUs.
pub fn promise(ranked: &[Candidate], each: usize, request: &Request, snapshot: &Snapshot) -> Vec<Placement> {
    let mut taken: Vec<(&Candidate, usize)> = ranked.iter().map(|candidate| (candidate, 0)).collect();
    for _ in 0..each * request.count.ranks() {
        let open = taken.iter_mut().filter(|(candidate, ranks)| *ranks < room_for(&candidate.offer, request));
        let best = open.min_by_key(|&&mut (Candidate { offer, .. }, ranks)| {
            let (is_idle, left) = (offer.is_idle && ranks == 0, offer.available - Mib(offer.needed.0 * ranks as u64));
            (!offer.is_reserved || ranks > 0, choose::fit(request, is_idle, left))
        });
        best.into_iter().for_each(|(_, ranks)| *ranks += 1);
    }
    taken.retain(|&(_, ranks)| ranks > 0);
    taken.sort_by_key(|(candidate, _)| candidate.gpu);
    let most_on = |&(candidate, ranks): &(&Candidate, usize)| {
        let most = request.up_to.map_or(Mib::ZERO, |most| snapshot.gpus[candidate.gpu].amount(most));
        most.min(Mib(candidate.offer.available.0 / ranks as u64))
    };
    let everywhere = taken.iter().map(most_on).min().unwrap_or_default();
    let place = |(&Candidate { gpu, offer, .. }, ranks): (&Candidate, usize)| {
        let Offer { whole, parent, available, used_before, .. } = offer;
        let each = if request.min_free.is_some() { offer.needed.max(everywhere) } else { available };
        Placement { gpu, mib: Mib(each.0 * ranks as u64), whole, parent, available, used_before, ranks }
    };
    taken.into_iter().map(place).collect()
}

/// Where there is room for too few ranks, a GPU that others use is short of what one more would need.
pub fn explain_shortage(reason: &mut Reason, candidates: &[Candidate], request: &Request) {
    for Candidate { gpu, offer, .. } in candidates.iter().filter(|candidate| !candidate.offer.whole) {
        let ranks = room_for(offer, request);
        let is_otherwise_explained = offer.is_idle && candidates.len() < reason.each.len();
        if ranks < request.count.ranks() && !is_otherwise_explained {
            let needed = Mib(offer.needed.0.saturating_mul(ranks as u64 + 1));
            let short = Obstacle::Short { available: offer.available, needed, largest: None };
            reason.each.iter_mut().filter(|(at, _)| at == gpu).for_each(|(_, obstacle)| *obstacle = Some(short));
        }
    }
}
