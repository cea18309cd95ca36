//! What the policy decides, and its reasons.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::grant::Id;
use crate::ledger::Waiter;
use crate::ledger::format::{Place, Ticket};
use crate::request::Quota;
use crate::units::Mib;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Who {
    Claim(usize),
    /// The waiter of this verdict of the plan.
    Waiter(usize),
    Process(u32),
}

/// Why a GPU does not qualify.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    Settling,
    Closed(Who),
    /// This job has not reached CUDA yet, so the GPU's load says nothing.
    Starting(Who),
    Loaded {
        load: u32,
        most: u32,
    },
    Short {
        available: Mib,
        needed: Mib,
        largest: Option<Who>,
    },
    Claimed(Who),
    Busy(Who),
    Unexplained(Mib),
    /// CUDA would not show it beside the GPUs that qualify.
    Apart,
    LoadUnknown,
    TooSmall,
    OutsideParent,
    Fault,
    /// It would be one GPU more than the quota allows.
    OverQuota,
    /// No GPU is considered, because of the reason's restraint.
    HeldBack,
}

/// What holds a waiter back on account of its own user's jobs. Meanwhile it takes nothing from anyone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Restraint {
    /// Its record names the jobs.
    After,
    MaxJobs {
        running: usize,
        most: u32,
    },
    Quota {
        in_use: usize,
        quota: Quota,
    },
}

impl Obstacle {
    /// Lower is nearer to qualifying.
    fn distance(&self) -> (u8, u64) {
        match *self {
            Self::Settling => (0, 0),
            Self::Closed(_) | Self::Claimed(Who::Waiter(_)) => (1, 0),
            Self::Starting(_) => (2, 0),
            Self::Loaded { load, .. } => (3, load.into()),
            Self::Short { available, needed, .. } => (4, (needed - available).0),
            Self::Claimed(_) | Self::Busy(_) => (5, 0),
            Self::Unexplained(amount) => (6, amount.0),
            Self::LoadUnknown | Self::OutsideParent | Self::Fault => (7, 0),
            Self::TooSmall | Self::Apart | Self::OverQuota | Self::HeldBack => (8, 0),
        }
    }

    /// Whether what happens on the GPU can remove it.
    pub fn hangs_on_the_gpu(&self) -> bool {
        !matches!(self, Self::TooSmall | Self::OverQuota | Self::HeldBack)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Reason {
    /// Each GPU that the request may use, with what is in its way.
    pub each: Vec<(usize, Option<Obstacle>)>,
    pub needed: usize,
    pub restraint: Option<Restraint>,
}

impl Reason {
    pub fn qualifying(&self) -> usize {
        self.each.iter().filter(|(_, obstacle)| obstacle.is_none()).count()
    }

    /// Of the nearest GPUs that would make up the number, the one that is furthest from qualifying.
    pub fn deciding(&self) -> Option<(usize, Obstacle)> {
        let obstacles = self.each.iter().filter_map(|&(gpu, obstacle)| Some((gpu, obstacle?)));
        let missing = self.needed.saturating_sub(self.qualifying()).max(1);
        let nearest = obstacles.k_smallest_by_key(missing.min(self.each.len()), |&(gpu, it)| (it.distance(), gpu));
        nearest.min_by_key(|(_, obstacle)| Reverse(obstacle.distance()))
    }
}

/// A grant's part on one GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub gpu: usize,
    pub mib: Mib,
    pub whole: bool,
    pub parent: Option<Id>,
    pub available: Mib,
    /// What the processes of a pick had there before it. `mib` comes on top.
    pub used_before: Mib,
    /// How many of the request's ranks divide `mib`.
    pub ranks: usize,
}

#[derive(Clone, Debug)]
pub enum Decision {
    Start {
        placements: Vec<Placement>,
        reason: Reason,
    },
    Wait {
        reason: Reason,
        /// GPUs closed to later requests for this waiter's sake.
        closes: Vec<usize>,
        /// What it should hold meanwhile.
        gathers: Vec<Placement>,
        /// It has its GPUs once `--stable-for` has passed.
        is_settling: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub waiter: Waiter,
    pub place: Place,
    pub decision: Decision,
    /// The GPUs that it could take, were `--stable-for` no concern.
    pub qualifying: Vec<usize>,
    /// `false` while it is passed over. Its decision then takes nothing from those behind it.
    pub has_say: bool,
}

impl Verdict {
    pub fn id(&self) -> Id {
        self.waiter.ticket.id
    }

    pub fn reason(&self) -> &Reason {
        match &self.decision {
            Decision::Start { reason, .. } | Decision::Wait { reason, .. } => reason,
        }
    }

    /// It has its GPUs, now or once they have settled.
    pub fn takes_turn(&self) -> bool {
        matches!(self.decision, Decision::Start { .. } | Decision::Wait { is_settling: true, .. })
    }

    /// It is granted GPUs, gathers them or closes them.
    pub fn keeps_gpus(&self) -> bool {
        match &self.decision {
            Decision::Start { .. } => true,
            Decision::Wait { closes, gathers, is_settling, .. } => {
                *is_settling || !closes.is_empty() || !gathers.is_empty()
            }
        }
    }

    /// Whether this is the waiter's own verdict, or that of one who asks for the same and must wait.
    pub fn speaks_for(&self, ticket: Ticket) -> bool {
        self.id() == ticket.id || (self.waiter.ticket.line() == ticket.line() && !self.takes_turn())
    }
}
