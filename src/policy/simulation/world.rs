//! A machine with random users and jobs, on which time jumps from event to event.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;

use crate::gpu::{Gpu, Memory, Process, Role, Snapshot};
use crate::grant::{Id, Uuid};
use crate::ledger::format::{ClaimRecord, Place, Share, Ticket, Turn, WaiterRecord};
use crate::ledger::{Claim, Entries, Line, Waiter};
use crate::owners::Owners;
use crate::policy::{Decision, Placement, PolicyInput, Verdict, plan};
use crate::request::{Count, Request, Size};
use crate::units::{Mib, Moment};

pub const LONGEST_JOB: Duration = Duration::from_secs(100);

#[derive(Clone, Debug)]
pub struct Job {
    pub ticket: Ticket,
    pub request: Request,
    pub allowed: Vec<usize>,
    pub span: Duration,
}

#[derive(Clone, Debug)]
pub struct Running {
    pub job: Job,
    pub place: Place,
    pub started: Moment,
    pub placements: Vec<Placement>,
    /// How much of its promise it has allocated so far, in quarters.
    pub quarters: u64,
}

pub struct World {
    pub random: Rng,
    pub now: Moment,
    pub sizes: Vec<Mib>,
    /// Memory on each GPU of a program that knows nothing of gpurun.
    pub strangers: Vec<Mib>,
    /// Latest first.
    pub coming: Vec<Job>,
    pub waiting: Vec<Job>,
    pub running: Vec<Running>,
    turns: HashMap<u32, Vec<Turn>>,
}

fn uuid(gpu: usize) -> Uuid {
    Uuid(gpu.to_string())
}

impl World {
    /// Jobs arrive faster than the machine can run them, so there is always a queue.
    pub fn random(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let sizes: Vec<Mib> =
            (0..random.usize(1..=5)).map(|_| Mib([16, 24, 24, 40][random.usize(..4)] * 1024)).collect();
        let kinds: Vec<(Request, Vec<usize>)> =
            (0..random.usize(1..=5)).map(|_| random_request(&mut random, sizes.len())).collect();
        Self::with_kinds(random, sizes, &kinds)
    }

    pub fn with_kinds(mut random: Rng, sizes: Vec<Mib>, kinds: &[(Request, Vec<usize>)]) -> Self {
        let (users, gap) = (random.u32(1..=4), random.u64(5_000..40_000));
        let mut arrived = Moment(0);
        let mut coming: Vec<Job> = (1..=24)
            .map(|id| {
                arrived = arrived + Duration::from_millis(random.u64(1..gap));
                let class = random.usize(..kinds.len());
                let ticket = Ticket { arrived, id: Id(id), user: random.u32(..users), scope: 0, class: class as u64 };
                let (request, allowed) = kinds[class].clone();
                Job { ticket, request, allowed, span: LONGEST_JOB.mul_f64(random.f64()) + Duration::from_nanos(1) }
            })
            .collect();
        coming.reverse();
        let strangers = vec![Mib::ZERO; sizes.len()];
        Self {
            random,
            now: Moment(0),
            sizes,
            strangers,
            coming,
            waiting: Vec::new(),
            running: Vec::new(),
            turns: HashMap::new(),
        }
    }

    /// Goes to the next arrival or end. `false` if there is none.
    pub fn advance(&mut self) -> bool {
        let end = |running: &Running| running.started + running.job.span;
        let Some(next) = self.running.iter().map(end).chain(self.coming.last().map(|job| job.ticket.arrived)).min()
        else {
            return false;
        };
        self.now = self.now.max(next);
        self.running.retain(|running| end(running) > self.now);
        self.waiting.extend(self.coming.pop_if(|job| job.ticket.arrived <= self.now));
        for running in &mut self.running {
            running.quarters = self.random.u64(..=4);
        }
        true
    }

    pub fn plan(&self) -> Vec<Verdict> {
        let snapshot = Snapshot {
            gpus: (0..self.sizes.len()).map(|gpu| self.gpu(gpu)).collect(),
            pids_are_ours: true,
            ..Snapshot::default()
        };
        let owners: Owners =
            self.running.iter().map(|running| (running.job.ticket.id.0 as u32, vec![running.job.ticket.id])).collect();
        let entries = Entries {
            claims: self.running.iter().map(claim).collect(),
            lines: self.lines(),
            turns: self.turns.clone(),
            tickets: Vec::new(),
        };
        plan(&PolicyInput { snapshot: &snapshot, entries: &entries, owners: &owners, now: self.now }, None)
    }

    /// Starts any one of the waiters whose turn it is, as a race between their processes would.
    pub fn start_one(&mut self, verdicts: &[Verdict]) -> Option<&Running> {
        let starting: Vec<&Verdict> =
            verdicts.iter().filter(|verdict| matches!(verdict.decision, Decision::Start { .. })).collect();
        let verdict = self.random.choice(starting)?;
        let Decision::Start { placements, .. } = verdict.decision.clone() else { return None };
        let job = self.waiting.remove(self.waiting.iter().position(|job| job.ticket.id == verdict.waiter)?);
        self.now = self.now + Duration::from_micros(1);
        let turns = placements.iter().map(|placement| Turn {
            uuid: uuid(placement.gpu),
            arrived: job.ticket.arrived,
            granted: self.now,
        });
        self.turns.entry(job.ticket.user).or_default().extend(turns);
        self.running.push(Running { job, place: verdict.place, started: self.now, placements, quarters: 0 });
        self.running.last()
    }

    pub fn tenants(&self, gpu: usize) -> impl Iterator<Item = (&Running, &Placement)> {
        self.running.iter().filter_map(move |running| {
            Some((running, running.placements.iter().find(|placement| placement.gpu == gpu)?))
        })
    }

    fn gpu(&self, gpu: usize) -> Gpu {
        let jobs = self
            .tenants(gpu)
            .map(|(running, placement)| (running.job.ticket.id.0 as u32, Mib(placement.mib.0 * running.quarters / 4)));
        let listed = jobs.chain([(9999, self.strangers[gpu])]).filter(|&(_, used)| used > Mib::ZERO);
        let processes: Vec<Process> =
            listed.map(|(pid, used)| Process { pid, used: Some(used), role: Role::Compute }).collect();
        let free = self.sizes[gpu] - processes.iter().filter_map(|process| process.used).sum();
        Gpu {
            uuid: uuid(gpu),
            index: gpu as u32,
            slice: None,
            name: Some(self.sizes[gpu].to_string()),
            fault: None,
            memory: Memory { total: self.sizes[gpu], reserved: Some(Mib::ZERO), free, is_unified: false },
            load: Some(0),
            processes: Some(processes),
            is_single_process: false,
        }
    }

    fn lines(&self) -> Vec<Line> {
        let mut lines: Vec<Line> = Vec::new();
        for Job { ticket, request, allowed, .. } in &self.waiting {
            match lines
                .iter_mut()
                .find(|line| (line.head.ticket.user, line.head.ticket.class) == (ticket.user, ticket.class))
            {
                Some(line) => line.tickets.push(*ticket),
                None => {
                    let record = WaiterRecord {
                        allowed: allowed.iter().copied().map(uuid).collect(),
                        request: Some(request.clone()),
                        ..WaiterRecord::default()
                    };
                    lines.push(Line {
                        head: Waiter { ticket: *ticket, pid: None, record, is_suspended: false },
                        tickets: vec![*ticket],
                    });
                }
            }
        }
        lines
    }
}

/// One that the smallest card can meet.
fn random_request(random: &mut Rng, gpus: usize) -> (Request, Vec<usize>) {
    let mut allowed: Vec<usize> = (0..gpus).filter(|_| random.u8(..4) > 0).collect();
    if allowed.is_empty() || random.bool() {
        allowed = (0..gpus).collect();
    }
    let least = if random.bool() { 1 } else { random.usize(1..=allowed.len()) };
    let min_free =
        [None, Some(Size::Mib(Mib(random.u64(2000..16000)))), Some(Size::Millionths(random.u32(100_000..900_000)))]
            [random.usize(..3)];
    let request = Request {
        min_free,
        up_to: min_free.filter(|_| random.u8(..5) == 0).map(|_| Size::Millionths(900_000)),
        exclusive: random.u8(..8) == 0,
        count: Count::Between(least, least + random.usize(..2)),
        pack: random.u8(..4) == 0,
        ..Request::default()
    };
    (request, allowed)
}

fn claim(running: &Running) -> Claim {
    let share = |placement: &Placement| Share {
        uuid: uuid(placement.gpu),
        mib: placement.mib,
        whole: placement.whole,
        parent: None,
    };
    let record = ClaimRecord {
        gpus: running.placements.iter().map(share).collect(),
        place: running.place,
        granted: running.started,
        ..ClaimRecord::default()
    };
    Claim { id: running.job.ticket.id, user: running.job.ticket.user, pid: None, record, kept: Vec::new() }
}
