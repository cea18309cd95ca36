//! What a keeper decides for a guarded job on one GPU.

mod review;
mod room;

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use super::floor::Floor;

use super::growth::Growth;
use super::in_force::InForce;
use super::neighbours::{Neighbours, Provider};
use super::processes::{GuardedProcesses, Use};
use super::unreached::{Sighting, Unreached};
use crate::grant::Id;
use crate::guard::wire::{Fitness, Question, Reply, Request};
use crate::keeper::awaited_job::GpuReading;
use crate::keeper::held_gpu::HeldGpu;
use crate::keeper::pausing::shared::{Stage, shared};
use crate::keeper::protocol::GuardOrder;
use crate::keeper::silence::{Probe, Silence};
use crate::keeper::watch::gauge::gauge;
use crate::ledger::format::Share;
use crate::ledger::wake;
use crate::units::{Mib, Moment};

/// A process may take or free this much without asking, where memory is plentiful.
const SLACK: Mib = Mib(32);
/// It is plentiful while the card and the promise both have this much left.
const PLENTY: Mib = Mib(512);
/// Where it is, a reading serves for this long while the job only frees and takes again.
const RECENT: Duration = Duration::from_millis(10);
/// Between reviews while a floor's job is on the GPU. A process that the guard does not reach has about 100 ms.
const WATCHFUL: Duration = Duration::from_millis(40);
/// Between reviews where nothing is held, and between readings of the margin while no claim changes.
const RELAXED: Duration = Duration::from_secs(1);

/// To a process that wants to take memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Yes,
    NotYet,
    No,
}

impl From<bool> for Answer {
    fn from(is_yes: bool) -> Self {
        if is_yes { Self::Yes } else { Self::No }
    }
}

pub enum HeldForJob {
    Nothing,
    /// Any hold but `until-exit`.
    UntilArrival(Box<HeldGpu>),
    Floor(Floor),
}

/// What has happened so far in one exchange.
#[derive(Default)]
pub struct Exchange {
    first: Option<Question>,
    /// The card's, once the call has been made.
    free: Mib,
    /// What the call frees, and of how much, until it has been made.
    freeing: Option<(Mib, Use)>,
    released: Mib,
    short_since: Option<Moment>,
}

pub struct GuardedGpu {
    claim: Id,
    share: &'static Share,
    /// The share's amount, or what that has been raised to.
    promise: Mib,
    /// Until then, a provider may still hold memory that a raise has given to the job.
    handed_over: Moment,
    /// The most that the job could have here, by what CUDA last told it.
    offered: Option<Mib>,
    /// The most that it has had here.
    peak: Mib,
    /// What the card had free at the last exchange that read it, and when.
    last_free: (Mib, Moment),
    /// What was free, held and the job's at the last full reading. Without one, what is free is reckoned from it.
    within_reach: Mib,
    pub silence: Silence,
    position: usize,
    is_capped: bool,
    is_lenient: bool,
    watches_use: bool,
    growth: Growth,
    last_review: Moment,
    pids_are_ours: bool,
    holding: HeldForJob,
    provider: Option<Provider>,
    /// The floor is not ours to hold for now.
    defers_to_provider: bool,
    processes: GuardedProcesses,
    unreached: Unreached,
    sighting: Sighting,
    neighbours: Neighbours,
    next_margin: Moment,
    unsettled_until: Moment,
    in_force: &'static InForce,
}

impl GuardedGpu {
    pub fn new(
        order: &'static GuardOrder,
        position: usize,
        before: &GpuReading,
        ledger: &'static Path,
        holding: HeldForJob,
        in_force: &'static InForce,
    ) -> Self {
        let (share, pids_are_ours) = (&order.shares[position], before.pids_are_ours);
        let silence = Silence::default();
        let neighbours = Neighbours::new(order.claim, ledger, share, silence.clone());
        let provider = neighbours.provider();
        Self {
            claim: order.claim,
            share,
            promise: share.mib,
            handed_over: Moment(0),
            offered: None,
            peak: Mib::ZERO,
            last_free: (Mib::ZERO, Moment(0)),
            within_reach: before.free + holding.held(),
            silence,
            position,
            is_capped: order.is_capped,
            is_lenient: order.is_lenient,
            watches_use: order.watches_use,
            growth: Growth::new(order.claim, order.command, share, &in_force.locks),
            last_review: Moment(0),
            pids_are_ours,
            holding,
            provider,
            defers_to_provider: provider.is_some(),
            processes: GuardedProcesses::default(),
            unreached: Unreached::new(order.claim, order.command, before),
            sighting: Sighting::None,
            neighbours,
            next_margin: Moment(0),
            unsettled_until: Moment(0),
            in_force,
        }
    }

    pub fn exits(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.processes.exits()
    }

    pub fn probe(&self) -> Probe {
        Probe { gpu: &self.share.uuid, follows: None, own: self.holding.held(), lists_processes: true }
    }

    pub fn probe_for_review(&self) -> Probe {
        Probe { follows: Some(self.last_review), ..self.probe() }
    }

    /// The reading that `answer` wants.
    pub fn probe_for(&self, pid: u32, request: Request, exchange: &Exchange) -> Option<Probe> {
        let (amount, only_free) = (Mib::covering(request.bytes), Probe { lists_processes: false, ..self.probe() });
        match request.question {
            Question::Take => (!self.is_routine(pid, amount)).then(|| self.probe()),
            Question::Give => self.recent_plenty(amount).is_none().then_some(only_free),
            Question::Short => matches!(self.holding, HeldForJob::Floor(_)).then_some(only_free),
            Question::Done => exchange.short_since.map(|_| self.probe()),
            Question::Measure | Question::Blind => Some(self.probe()),
            Question::Succeeded | Question::Fit | Question::Uses | Question::Blocked => None,
        }
    }

    /// Without a reading, the answer comes from the books.
    pub fn answer(
        &mut self,
        pid: u32,
        request: Request,
        exchange: &mut Exchange,
        reading: Option<GpuReading>,
    ) -> Reply {
        let free = self.free_by(reading.as_ref());
        let (allocated, amount) = (Mib::covering(request.allocated), Mib::covering(request.bytes));
        let first = *exchange.first.get_or_insert(request.question);
        let mut reply = Reply { least: request.allocated, most: request.allocated, ..Reply::ANYTHING };
        let is_admitted = request.question != Question::Take || shared().admit(pid);
        let stage = shared().stage;
        if stage != Stage::OnCard {
            self.processes.expect_absence();
        }
        if request.question == Question::Take {
            gauge().note_process(pid);
        }
        match request.question {
            Question::Take if !is_admitted => (reply.is_yes, reply.is_not_yet) = (false, true),
            // This may be the restore, which a refusal would ruin. Or the job has gone on before we have heard of that.
            Question::Take if matches!(stage, Stage::Returning(_)) => {
                self.processes.allow(pid, allocated, Mib::ZERO);
                reply.is_yes = self.processes.total() + amount <= self.promise.max(self.peak);
                reply.is_not_yet = !reply.is_yes;
                self.processes.allow(pid, allocated, if reply.is_yes { amount } else { Mib::ZERO });
            }
            Question::Short if matches!(stage, Stage::Returning(_)) => std::thread::sleep(WATCHFUL),
            Question::Done if first == Question::Take && !self.processes.has(pid) => {}
            Question::Fit => {
                shared().note_fitness(pid, Fitness::decode(request.bytes));
                reply.is_yes = self.watches_use;
            }
            Question::Uses => self.note_activity(),
            Question::Blocked => reply.is_yes = self.note_blocked(pid, request.bytes > 0),
            Question::Take if reading.is_none() && self.is_routine(pid, amount) => {
                exchange.free = self.last_free.0 - amount;
                self.processes.allow(pid, allocated, amount);
                let (used, free) = (self.processes.usage(), self.last_free.0);
                self.own_floor().into_iter().for_each(|floor| floor.make_way(amount, used, free));
            }
            Question::Take => {
                self.hear_from(pid, allocated, reading.as_ref());
                exchange.free = free - amount;
                let answer = self.may_take(amount, reading.as_ref().map(|now| now.free));
                (reply.is_yes, reply.is_not_yet) = (answer == Answer::Yes, answer == Answer::NotYet);
                if reply.is_yes {
                    self.processes.allow(pid, allocated, amount);
                    self.make_way(amount, reading.unwrap_or(GpuReading { free, ..GpuReading::default() }));
                } else if answer == Answer::No {
                    gauge().note_refusal(self.processes.allocated() + amount, &self.in_force.locks);
                }
            }
            Question::Give => {
                exchange.free = self.recent_plenty(amount).unwrap_or(free);
                let used = self.processes.usage();
                exchange.freeing = Some((amount, used));
                self.own_floor().into_iter().for_each(|floor| floor.anticipate(amount, used, exchange.free));
            }
            Question::Measure => {
                if self.processes.has(pid) {
                    self.hear_from(pid, allocated, reading.as_ref());
                }
                exchange.free = free;
                reply.free = self.most_free().map_or(u64::MAX, Mib::bytes);
                reply.total = if self.is_capped { self.promise.bytes() } else { u64::MAX };
                let told = Mib::from_bytes(reply.free).min(exchange.free + self.holding.held());
                self.offered = Some(self.processes.allocated() + told);
            }
            Question::Short => reply.is_yes = self.release_more(amount, free, exchange),
            Question::Done if first == Question::Measure && !self.processes.has(pid) => {}
            Question::Done => {
                exchange.freeing = None;
                let slack = self.finish(pid, allocated, exchange, reading.as_ref()).bytes();
                (reply.least, reply.most) =
                    (request.allocated.saturating_sub(slack), request.allocated.saturating_add(slack));
            }
            Question::Succeeded => gauge().note_success(pid),
            Question::Blind => {
                self.processes.forget(pid);
                self.unreached.blind.insert(pid);
                self.review(reading, false);
                return Reply::ANYTHING;
            }
        }
        let awaited = if self.defers_to_provider && self.provider != Some(Provider::Throughout) {
            self.left()
        } else {
            Mib::ZERO
        };
        let held = self.holding.held() + if request.question == Question::Measure { awaited } else { Mib::ZERO };
        Reply { held: held.bytes(), is_urgent: self.own_floor().is_some() && exchange.free < PLENTY, ..reply }
    }

    /// A job that was idle is to be asked no longer.
    fn note_activity(&self) {
        let mut shared = shared();
        let was_silent = (shared.last_use + RELAXED).has_passed();
        shared.note_use();
        if was_silent && self.watches_use {
            wake::send(self.claim);
        }
    }

    /// Returns whether it is we who keep the process waiting.
    fn note_blocked(&mut self, pid: u32, is_interrupted: bool) -> bool {
        let mut shared = shared();
        if shared.is_on_card() {
            shared.note_use();
            return self.growth.note_blocked(is_interrupted);
        }
        shared.blocked.get_or_insert(pid);
        shared.is_interrupted |= is_interrupted;
        wake::send(self.claim);
        true
    }

    /// While a process frees memory on a full card, asks the driver for that memory over and over. One of
    /// those calls is then next in line, ahead of any neighbour that has yet to learn what is free.
    pub fn reach_for_freed(&mut self, exchange: &Exchange) {
        if let Some(((amount, used), floor)) = exchange.freeing.zip(self.own_floor()) {
            floor.reach_for(amount, used, exchange.free);
        }
    }

    fn observe(&mut self, reading: Option<&GpuReading>) {
        let Some(now) = reading else { return self.processes.forget_ended() };
        self.processes.observe(&now.used);
        self.within_reach = now.free + self.holding.held() + self.processes.allocated();
    }

    /// The books take it that only the job and we have taken or freed memory since the last reading.
    fn free_by(&self, reading: Option<&GpuReading>) -> Mib {
        reading.map_or_else(|| self.within_reach - self.holding.held() - self.processes.allocated(), |now| now.free)
    }

    /// What the job has yet to take of its promise.
    fn left(&self) -> Mib {
        self.promise - self.processes.total()
    }

    /// What was free a moment ago, if that leaves plenty beside `amount`. The driver takes longer to tell than to allocate.
    fn recent_plenty(&self, amount: Mib) -> Option<Mib> {
        let (free, read) = self.last_free;
        (free >= amount + PLENTY && !(read + RECENT).has_passed()).then_some(free)
    }

    /// Whether `pid` only takes back what the job has had before, far from any limit.
    fn is_routine(&self, pid: u32, amount: Mib) -> bool {
        let is_handing_over = matches!(&self.holding, HeldForJob::UntilArrival(gpu) if !gpu.is_done());
        let is_within = self.processes.allocated() + amount <= self.peak && amount + PLENTY <= self.left();
        self.processes.has(pid) && is_within && !is_handing_over && self.recent_plenty(amount).is_some()
    }

    fn note_use(&mut self) {
        shared().uses = self.processes.total();
        if let used @ Mib(1..) = self.processes.allocated() {
            self.peak = self.peak.max(used);
            gauge().note_guarded(used, self.offered, &self.in_force.locks);
        }
    }

    /// The floor, unless it is out of use for now.
    fn own_floor(&mut self) -> Option<&mut Floor> {
        match &mut self.holding {
            HeldForJob::Floor(floor)
                if self.sighting == Sighting::None && !self.defers_to_provider && shared().is_on_card() =>
            {
                Some(floor)
            }
            _ => None,
        }
    }

    fn hear_from(&mut self, pid: u32, allocated: Mib, reading: Option<&GpuReading>) {
        self.observe(reading);
        self.processes.allow(pid, allocated, Mib::ZERO);
        if let Some(now) = reading {
            self.last_free = (now.free, Moment::now());
            self.processes.measure_overhead(pid, &now.used);
        }
    }

    /// Returns how much the process may take or free without asking.
    fn finish(&mut self, pid: u32, allocated: Mib, exchange: &Exchange, reading: Option<&GpuReading>) -> Mib {
        self.processes.allow(pid, allocated, Mib::ZERO);
        // Only the driver knows how much a call has taken that it refused at first.
        if exchange.short_since.is_some() {
            self.hear_from(pid, allocated, reading);
        }
        let is_plentiful = exchange.free >= PLENTY && self.left() >= PLENTY;
        let slack = if is_plentiful { SLACK } else { Mib::ZERO };
        self.processes.allow(pid, allocated, slack);
        self.note_use();
        let used = self.processes.usage();
        self.own_floor().into_iter().for_each(|floor| floor.settle(used, is_plentiful));
        slack
    }
}

impl HeldForJob {
    /// During a pause. Returns when to look again.
    fn lend(&mut self) -> Duration {
        match self {
            Self::Nothing => return RELAXED,
            Self::UntilArrival(gpu) => gpu.memory.shrink(Mib::ZERO),
            Self::Floor(floor) => floor.release_all(),
        }
        WATCHFUL
    }

    pub fn held(&self) -> Mib {
        match self {
            Self::Nothing => Mib::ZERO,
            Self::UntilArrival(gpu) => gpu.memory.held(),
            Self::Floor(floor) => floor.held(),
        }
    }
}
