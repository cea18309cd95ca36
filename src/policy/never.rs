//! Requests that no amount of waiting can meet.

use itertools::Itertools;

use super::mig;
use crate::gpu::{Gpu, Snapshot, ids};
use crate::grant::Uuid;
use crate::ledger::Claim;
use crate::request::{Quota, Request, Size};
use crate::units::Mib;

#[derive(Clone, Debug, PartialEq)]
pub enum Never {
    TooFew {
        present: usize,
        needed: usize,
    },
    /// These GPUs' faults leave too few.
    Faulty {
        faulty: Vec<usize>,
        healthy: usize,
        needed: usize,
    },
    TooLarge {
        size: Size,
        largest: Mib,
        fitting: usize,
        needed: usize,
    },
    LoadUnknown {
        gpu: usize,
    },
    /// CUDA would show the job too few of the GPUs at once.
    Apart {
        why: String,
        together: usize,
        needed: usize,
    },
    /// `--exclusive` inside a job that shares its GPUs.
    ParentIsShared,
    OverQuota {
        needed: usize,
        quota: Quota,
    },
}

/// The fewest and the most GPUs that a request takes. One that cannot be seen from here counts as healthy.
pub fn bounds(request: &Request, allowed: &[Uuid], snapshot: &Snapshot) -> (usize, usize) {
    if !request.count.is_several() {
        return (1, 1);
    }
    let mut able: Vec<&Gpu> = snapshot.gpus.iter().filter(|gpu| allowed.contains(&gpu.uuid)).collect();
    let unseen = allowed.len().saturating_sub(able.len());
    able.retain(|gpu| gpu.fault.is_none());
    mig::keep_compatible(&mut able, |gpu| *gpu, request, snapshot);
    request.count.bounds(able.len() + unseen)
}

pub fn check(
    request: &Request,
    quota: Option<Quota>,
    allowed: &[Uuid],
    parent: Option<&Claim>,
    snapshot: &Snapshot,
) -> Result<(), Never> {
    let (needed, _) = bounds(request, allowed, snapshot);
    let present: Vec<(usize, &Gpu)> =
        snapshot.gpus.iter().enumerate().filter(|(_, gpu)| allowed.contains(&gpu.uuid)).collect();
    if present.len() < needed {
        return Err(Never::TooFew { present: present.len(), needed });
    }
    let (mut able, faulty): (Vec<_>, Vec<_>) = present.into_iter().partition(|(_, gpu)| gpu.fault.is_none());
    if able.len() < needed {
        return Err(Never::Faulty {
            faulty: faulty.iter().map(|&(position, _)| position).collect(),
            healthy: able.len(),
            needed,
        });
    }
    let share = |gpu: &Gpu| parent.and_then(|parent| parent.share_of(&gpu.uuid)).map(|(share, _)| share);
    if request.exclusive {
        able.retain(|(_, gpu)| share(gpu).is_none_or(|share| share.whole));
        if able.len() < needed {
            return Err(Never::ParentIsShared);
        }
    }
    let capacity = |gpu: &Gpu| match share(gpu) {
        Some(share) if share.whole && share.parent.is_none() => share.mib.max(gpu.capacity()),
        Some(share) => share.mib,
        None => gpu.capacity(),
    };
    if let Some(size) = request.min_free {
        let largest = able.iter().map(|(_, gpu)| capacity(gpu)).max().unwrap_or_default();
        able.retain(|(_, gpu)| gpu.least(size) <= capacity(gpu));
        if able.len() < needed {
            return Err(Never::TooLarge { size, largest, fitting: able.len(), needed });
        }
    }
    let mut together: Vec<&Gpu> = able.iter().map(|&(_, gpu)| gpu).collect();
    if let Some(why) = ids::why_not_together(&together, snapshot) {
        mig::keep_compatible(&mut together, |gpu| *gpu, request, snapshot);
        if together.len() < needed {
            return Err(Never::Apart { why, together: together.len().max(1), needed });
        }
    }
    let unknown: Vec<usize> =
        able.iter().filter(|(_, gpu)| request.max_util.is_some() && gpu.load.is_none()).map(|&(p, _)| p).collect();
    if able.len() - unknown.len() < needed {
        return Err(Never::LoadUnknown { gpu: unknown[0] });
    }
    let ranks_on = |gpu: &Gpu| match request.min_free.filter(|_| !request.exclusive && !gpu.is_single_process) {
        Some(size) => request.ranks_in(capacity(gpu), gpu.amount(size)),
        None => 1,
    };
    let rooms = able.iter().filter(|(at, _)| !unknown.contains(at)).map(|(_, gpu)| ranks_on(gpu));
    let (room, for_all_ranks) = (rooms.clone().sum(), needed.saturating_mul(request.count.ranks()));
    let is_too_low =
        |quota: &Quota| quota.gpus() < needed || rooms.sorted().rev().take(quota.gpus()).sum::<usize>() < for_all_ranks;
    match quota.filter(is_too_low) {
        _ if room < for_all_ranks => Err(Never::TooFew { present: room, needed: for_all_ranks }),
        Some(quota) => Err(Never::OverQuota { needed: needed.max(quota.gpus() + 1), quota }),
        None => Ok(()),
    }
}
