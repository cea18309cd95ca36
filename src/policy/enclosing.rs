//! What the claims of a launch's own ancestors mean for it. It must never wait for one of them to end.

use crate::gpu::Gpu;
use crate::grant::Id;
use crate::ledger::Claim;
use crate::request::Request;
use crate::units::Mib;

/// `outer`, and the claims that draw on it through any number of steps. `claims` are oldest first.
pub fn family(outer: Id, claims: &[Claim]) -> Vec<Id> {
    let mut family = vec![outer];
    for claim in claims {
        if claim.record.gpus.iter().any(|share| share.parent.is_some_and(|parent| family.contains(&parent))) {
            family.push(claim.id);
        }
    }
    family
}

pub fn is_within(claim: &Claim, outer: Id, claims: &[Claim]) -> bool {
    family(outer, claims).contains(&claim.id)
}

/// Whether `gpu` could ever meet `request` while the `ancestors` last, without drawing on them.
pub fn leaves_room(ancestors: &[&Claim], request: &Request, gpu: &Gpu) -> bool {
    let shares = ancestors.iter().filter_map(|claim| Some(claim.share_of(&gpu.uuid)?.0));
    let outermost: Vec<_> =
        shares.filter(|share| !ancestors.iter().any(|claim| Some(claim.id) == share.parent)).collect();
    let promised: Mib = outermost.iter().map(|share| share.mib).sum();
    let can_share = !request.wants_idle() && !outermost.iter().any(|share| share.whole);
    let fits = request.min_free.is_some_and(|size| gpu.least(size) <= gpu.capacity() - promised);
    outermost.is_empty() || (can_share && fits)
}
