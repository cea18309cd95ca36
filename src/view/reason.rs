//! The policy's reasons in words: the same for the wait line, `--verbose`, `status` and the timeout.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::names::Names;
use crate::ledger::format::ClaimKind;
use crate::policy::{Decision, Obstacle, Placement, Plan, PolicyInput, Reason, Verdict, Who};

pub const UNSEEN: &str = "its GPUs cannot all be seen from here";

pub struct WaitMessage {
    pub text: String,
    /// Stays the same while only the numbers in the text change.
    pub gist: u64,
}

impl WaitMessage {
    pub fn new(text: String, gist: impl Hash) -> Self {
        Self { text, gist: BuildHasherDefault::<DefaultHasher>::new().hash_one(gist) }
    }
}

pub struct Explainer<'a> {
    pub input: &'a PolicyInput<'a>,
    pub plan: &'a Plan,
    pub names: &'a Names<'a>,
}

impl Explainer<'_> {
    pub fn message(&self, verdict: &Verdict) -> WaitMessage {
        let reason = verdict.reason();
        let nearest = match verdict.decision {
            Decision::Start { .. } if verdict.has_say => return WaitMessage::new("its turn has come".to_owned(), 0),
            Decision::Start { .. } => {
                return WaitMessage::new(
                    "it did not start when its turn came; others go first meanwhile".to_owned(),
                    1,
                );
            }
            Decision::Wait { .. } => reason.nearest(),
        };
        let Some((gpu, obstacle)) = nearest else {
            return WaitMessage::new(UNSEEN.to_owned(), 2);
        };
        let count = match reason.needed {
            1 => String::new(),
            needed => format!("{} of {needed} GPUs ready; ", reason.qualifying()),
        };
        let who = match obstacle {
            Obstacle::Closed(who) | Obstacle::Starting(who) | Obstacle::Claimed(who) | Obstacle::Busy(who) => {
                Some(self.who(who))
            }
            Obstacle::Short { largest, .. } => largest.map(|who| self.who(who)),
            _ => None,
        };
        let gist = (gpu, std::mem::discriminant(&obstacle), who, count.clone());
        WaitMessage::new(format!("{count}{} {}", self.gpu(gpu), self.obstacle(gpu, obstacle)), gist)
    }

    /// Why one GPU was taken or passed over.
    pub fn outcome(&self, gpu: usize, bar: Option<&str>, reason: &Reason, taken: &[Placement]) -> String {
        let obstacle = reason.each.iter().find(|(each, _)| *each == gpu).and_then(|&(_, obstacle)| obstacle);
        let outcome = match (bar, obstacle, taken.iter().find(|placement| placement.gpu == gpu)) {
            (Some(bar), ..) => format!("is {bar}"),
            (_, _, Some(placement)) => format!("is taken, with {} available", placement.available),
            (_, Some(obstacle), _) => self.obstacle(gpu, obstacle),
            _ if taken.is_empty() => "qualifies".to_owned(),
            _ => "qualifies, but ranks lower".to_owned(),
        };
        format!("{} {outcome}", self.gpu(gpu))
    }

    fn gpu(&self, gpu: usize) -> String {
        format!("GPU {}", self.input.snapshot.gpus[gpu].label())
    }

    fn obstacle(&self, gpu: usize, obstacle: Obstacle) -> String {
        match obstacle {
            Obstacle::Settling => "qualifies, but not yet for as long as --stable-for asks".to_owned(),
            Obstacle::Closed(who) | Obstacle::Claimed(who @ Who::Waiter(_)) => {
                format!("is kept for {}, ahead in the queue", self.who(who))
            }
            Obstacle::Starting(who) => format!("has no telling load until {} reaches CUDA", self.who(who)),
            Obstacle::Loaded { load, most } => format!("is at {load}% load, above {most}%"),
            Obstacle::Short { available, needed, largest } => {
                let whose = largest.map(|who| format!("; {} has most", self.who(who))).unwrap_or_default();
                match available.to_string() == needed.to_string() {
                    true => format!("has {} of {} MiB available{whose}", available.0, needed.0),
                    false => format!("has {available} of {needed} available{whose}"),
                }
            }
            Obstacle::Claimed(who) => {
                format!("is {} by {}", if self.is_held(who) { "held" } else { "claimed" }, self.who(who))
            }
            Obstacle::Busy(who) => format!("is in use by {}", self.who(who)),
            Obstacle::Unexplained(amount) => format!("has {amount} in use by no visible process"),
            Obstacle::LoadUnknown => "does not report its load".to_owned(),
            Obstacle::OutsideParent => "is outside the enclosing job's claim".to_owned(),
            Obstacle::Fault => {
                self.input.snapshot.gpus[gpu].fault.as_ref().map(ToString::to_string).unwrap_or_default()
            }
        }
    }

    fn is_held(&self, who: Who) -> bool {
        matches!(who, Who::Claim(claim) if matches!(self.input.entries.claims[claim].record.kind, ClaimKind::Reservation | ClaimKind::Gathering))
    }

    fn who(&self, who: Who) -> String {
        match who {
            Who::Claim(claim) => {
                let claim = &self.input.entries.claims[claim];
                self.names.job(claim.user, claim.record.label.text(), claim.pid)
            }
            Who::Waiter(verdict) => {
                let waiter = &self.plan.verdicts[verdict].waiter;
                self.names.job(waiter.ticket.user, waiter.record.label.text(), waiter.pid)
            }
            Who::Process(pid) if self.input.snapshot.pids_are_ours => self.names.process(pid),
            Who::Process(pid) => format!("the host's PID {pid}"),
        }
    }
}
