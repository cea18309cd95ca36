//! What the policy decides, and its reasons.

use crate::grant::Id;
use crate::ledger::Entries;
use crate::ledger::format::Place;
use crate::units::Mib;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Who {
    Claim(usize),
    /// The head of this line.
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
    LoadUnknown,
    OutsideParent,
    Fault,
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
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Reason {
    /// Each GPU that the request may use, with what is in its way.
    pub each: Vec<(usize, Option<Obstacle>)>,
    pub needed: usize,
}

impl Reason {
    pub fn qualifying(&self) -> usize {
        self.each.iter().filter(|(_, obstacle)| obstacle.is_none()).count()
    }

    pub fn nearest(&self) -> Option<(usize, Obstacle)> {
        self.each
            .iter()
            .filter_map(|&(gpu, obstacle)| Some((gpu, obstacle?)))
            .min_by_key(|(_, obstacle)| obstacle.distance())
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
    pub waiter: Id,
    pub line: usize,
    pub place: Place,
    pub decision: Decision,
    pub qualifying: Vec<usize>,
}

impl Verdict {
    pub fn reason(&self) -> &Reason {
        match &self.decision {
            Decision::Start { reason, .. } | Decision::Wait { reason, .. } => reason,
        }
    }
}

/// A waiter's own verdict or, if it has none, that of the one who waits ahead of it for the same.
pub fn verdict_for<'a>(verdicts: &'a [Verdict], entries: &Entries, waiter: Id) -> Option<&'a Verdict> {
    verdicts.iter().find(|verdict| verdict.waiter == waiter).or_else(|| {
        let line = entries.lines.iter().position(|line| line.tickets.iter().any(|ticket| ticket.id == waiter))?;
        verdicts.iter().rfind(|verdict| verdict.line == line)
    })
}
