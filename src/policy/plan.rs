//! Plays the whole queue through, in order of turns, against one snapshot.
//!
//! Every waiter computes the same plan, and acts only on its own part of it.

use std::borrow::Cow;

use super::card::{Card, CardClaim};
use super::choose::{self, Candidate};
use super::fit::{self, Requester};
use super::input::PolicyInput;
use super::never;
use super::order::{self, Turns};
use super::verdict::{Decision, Obstacle, Placement, Reason, Verdict, Who};
use crate::grant::{Id, Uuid};
use crate::ledger::format::{ClaimKind, Place, Ticket, Turn};
use crate::units::{Mib, Moment};

/// Which GPUs have qualified long enough for one waiter's `--stable-for`. Only that waiter knows.
pub type Settled<'a> = Option<(Id, &'a dyn Fn(&Uuid) -> bool)>;

struct Closure {
    gpu: usize,
    /// It binds only those who draw on the same claim, or on none.
    parent: Option<Id>,
    by: usize,
}

struct Planner<'a> {
    input: &'a PolicyInput<'a>,
    settled: Settled<'a>,
    cards: Vec<Card<'a>>,
    closures: Vec<Closure>,
    turns: Turns,
    /// Advances with each grant, so that the plan's grants have an order.
    now: Moment,
    verdicts: Vec<Verdict>,
}

/// One waiter, as its turn comes.
struct Contender<'a> {
    line: usize,
    ticket: Ticket,
    place: Place,
    requester: Requester<'a>,
    /// Positions in the snapshot.
    allowed: Vec<usize>,
    least: usize,
    most: usize,
}

/// A verdict for each line's head, and for those behind it up to the first that must wait.
pub fn plan<'a>(input: &'a PolicyInput<'a>, settled: Settled<'a>) -> Vec<Verdict> {
    let lines = &input.entries.lines;
    let mut planner = Planner {
        input,
        settled,
        cards: Card::all(input),
        closures: Vec::new(),
        turns: input.entries.turns.clone(),
        now: input.now,
        verdicts: Vec::new(),
    };
    let mut next = vec![0; lines.len()];
    let mut is_done = vec![false; lines.len()];
    'reorder: loop {
        let current: Vec<(Ticket, &[Uuid])> =
            lines.iter().zip(&next).map(|(line, &n)| (line.tickets[n], &line.head.record.allowed[..])).collect();
        let places = order::places(&current, &planner.turns);
        let mut waiting: Vec<usize> = (0..lines.len()).filter(|&line| !is_done[line]).collect();
        waiting.sort_by_key(|&line| (places[line], current[line].0));
        for line in waiting {
            let takes_turn = planner.judge(line, current[line].0, places[line]);
            is_done[line] = !takes_turn || next[line] + 1 == lines[line].tickets.len();
            if takes_turn {
                next[line] += usize::from(!is_done[line]);
                continue 'reorder;
            }
        }
        return planner.verdicts;
    }
}

impl<'a> Planner<'a> {
    /// Returns whether the waiter gets its GPUs.
    fn judge(&mut self, line: usize, ticket: Ticket, place: Place) -> bool {
        let PolicyInput { snapshot, entries, .. } = self.input;
        let record = &entries.lines[line].head.record;
        let positions = |gpus: &[Uuid]| -> Vec<usize> {
            (0..snapshot.gpus.len()).filter(|&gpu| gpus.contains(&snapshot.gpus[gpu].uuid)).collect()
        };
        let parent =
            record.parent.filter(|&parent| entries.claim(parent).is_some_and(|claim| claim.user == ticket.user));
        let is_head = entries.lines[line].head.ticket == ticket;
        // A waiter may see more than we do, and it keeps its closures through a brief doubt.
        let its_own_word = if is_head { positions(&record.closes) } else { Vec::new() };
        let Some(request) = &record.request else {
            self.close(&its_own_word, parent, line);
            return false;
        };
        let (least, most) = never::bounds(request, &record.allowed, snapshot);
        let requester = Requester { request, user: ticket.user, parent };
        let contender = Contender { line, ticket, place, requester, allowed: positions(&record.allowed), least, most };

        let (candidates, reason) = self.survey(&contender);
        let qualifying = candidates.iter().map(|candidate| candidate.gpu).collect();
        let takes_turn = candidates.len() >= least;
        let decision = if takes_turn {
            self.grant(&contender, &candidates, reason)
        } else {
            let closes = self.starved_of(&contender);
            let gathers = if is_head && request.gather { self.gather(&contender, candidates) } else { Vec::new() };
            self.close(if closes.is_empty() { &its_own_word } else { &closes }, parent, line);
            Decision::Wait { reason, closes, gathers, is_settling: false }
        };
        self.verdicts.push(Verdict { waiter: ticket.id, line, place, decision, qualifying });
        takes_turn
    }

    /// The GPUs that the contender could take now, best first, and what holds of each.
    fn survey(&self, contender: &Contender<'_>) -> (Vec<Candidate>, Reason) {
        let mut candidates = Vec::new();
        let mut each = Vec::new();
        for &gpu in &contender.allowed {
            let without_gathered = self.cards[gpu].without(|claim| claim.id == contender.ticket.id);
            let found = self.consider(contender, gpu, without_gathered.as_ref().unwrap_or(&self.cards[gpu]));
            candidates
                .extend(found.map(|candidate| Candidate { is_gathered: without_gathered.is_some(), ..candidate }));
            each.push((gpu, found.err()));
        }
        choose::rank(&mut candidates, contender.requester.request, self.input.snapshot);
        (candidates, Reason { each, needed: contender.least })
    }

    fn consider(&self, contender: &Contender<'_>, gpu: usize, card: &Card<'_>) -> Result<Candidate, Obstacle> {
        let mut offer = fit::offer(card, contender.requester, self.now)?;
        match self.closures.iter().find(|closure| closure.gpu == gpu && closure.parent == contender.requester.parent) {
            Some(closure) if !offer.is_reserved => return Err(Obstacle::Closed(Who::Waiter(closure.by))),
            // `--up-to` must not reach past the reservation on a closed GPU.
            Some(_) => {
                offer.available = offer
                    .parent
                    .and_then(|id| card.position(id))
                    .map_or(offer.needed, |r| card.unspent(r))
                    .min(offer.available)
            }
            None => {}
        }
        Ok(Candidate { gpu, offer, is_gathered: false })
    }

    /// A waiter whose GPUs have yet to settle keeps them, or overtakers would restart its clock for ever.
    fn grant(&mut self, contender: &Contender<'_>, candidates: &[Candidate], mut reason: Reason) -> Decision {
        let snapshot = self.input.snapshot;
        let is_settled = |gpu: usize| {
            self.settled
                .is_none_or(|(id, is_settled)| id != contender.ticket.id || is_settled(&snapshot.gpus[gpu].uuid))
        };
        let ready: Vec<Candidate> = candidates.iter().copied().filter(|candidate| is_settled(candidate.gpu)).collect();
        let starts = ready.len() >= contender.least;
        let pool = if starts { &ready } else { candidates };
        let chosen = choose::best_set(pool, contender.most.min(pool.len()), snapshot);
        let placements = choose::promise(&chosen, contender.requester.request, snapshot);
        for (gpu, obstacle) in &mut reason.each {
            *obstacle = obstacle.or((!is_settled(*gpu)).then_some(Obstacle::Settling));
        }
        self.now = Moment(self.now.0 + 1);
        self.admit(contender, &placements, ClaimKind::Job);
        let (arrived, granted) = (contender.ticket.arrived, self.now);
        let turns = placements.iter().map(|placement| Turn {
            uuid: snapshot.gpus[placement.gpu].uuid.clone(),
            arrived,
            granted,
        });
        self.turns.entry(contender.ticket.user).or_default().extend(turns);
        if starts {
            return Decision::Start { placements, reason };
        }
        let gathered: Vec<Candidate> = chosen.into_iter().filter(|candidate| candidate.is_gathered).collect();
        let gathers = choose::promise(&gathered, contender.requester.request, snapshot);
        Decision::Wait { reason, closes: Vec::new(), gathers, is_settling: true }
    }

    fn admit(&mut self, contender: &Contender<'_>, placements: &[Placement], kind: ClaimKind) {
        for placement in placements {
            let card = &mut self.cards[placement.gpu];
            if let Some(without_gathered) = card.without(|claim| claim.id == contender.ticket.id) {
                *card = without_gathered;
            }
            card.admit(CardClaim {
                id: contender.ticket.id,
                who: Who::Waiter(contender.line),
                user: contender.ticket.user,
                kind,
                parent: placement.parent,
                place: contender.place,
                granted: self.now,
                promise: placement.mib,
                whole: placement.whole,
                used: Mib::ZERO,
                held: Mib::ZERO,
                has_reached_cuda: false,
            });
        }
    }

    /// The GPUs to close, if the contender could start but for jobs that overtook it.
    fn starved_of(&self, contender: &Contender<'_>) -> Vec<usize> {
        let was_judged = |id: Id| self.verdicts.iter().any(|verdict| verdict.waiter == id);
        let overtook = |claim: &CardClaim| match claim.kind {
            _ if contender.requester.parent.is_some_and(|parent| claim.parent != Some(parent)) => false,
            ClaimKind::Gathering => !was_judged(claim.id),
            _ => matches!(claim.who, Who::Claim(_)) && claim.place > contender.place,
        };
        let mut within_reach: Vec<(Option<Moment>, usize)> = Vec::new();
        for &gpu in &contender.allowed {
            let card = &self.cards[gpu];
            let cleared = card.without(overtook).map_or(Cow::Borrowed(card), Cow::Owned);
            let others = || card.claims().iter().filter(|claim| overtook(claim) && claim.id != contender.ticket.id);
            // The load may be the overtakers' too.
            let is_loaded_by_them =
                |obstacle: Obstacle| matches!(obstacle, Obstacle::Loaded { .. }) && others().next().is_some();
            if self.consider(contender, gpu, &cleared).map_or_else(is_loaded_by_them, |_| true) {
                let is_ready = self.consider(contender, gpu, card).is_ok();
                within_reach.push((others().map(|claim| claim.granted).max().filter(|_| !is_ready), gpu));
            }
        }
        if within_reach.len() < contender.least {
            return Vec::new();
        }
        // Closed GPUs get no newer overtakers, so this choice moves only to GPUs that will be free sooner.
        within_reach.sort_unstable();
        let mut closes: Vec<usize> = within_reach.into_iter().take(contender.least).map(|(_, gpu)| gpu).collect();
        closes.sort_unstable();
        closes
    }

    /// What the contender should hold meanwhile. It adds nothing while another waiter has gathered any
    /// GPU that it may use, so whoever added last waits for no gatherer, and there is no deadlock.
    fn gather(&mut self, contender: &Contender<'_>, mut candidates: Vec<Candidate>) -> Vec<Placement> {
        let is_rival = |claim: &CardClaim| claim.kind == ClaimKind::Gathering && claim.id != contender.ticket.id;
        if contender.allowed.iter().any(|&gpu| self.cards[gpu].claims().iter().any(is_rival)) {
            candidates.retain(|candidate| candidate.is_gathered);
        }
        let placements = choose::promise(&candidates, contender.requester.request, self.input.snapshot);
        self.admit(contender, &placements, ClaimKind::Gathering);
        placements
    }

    fn close(&mut self, gpus: &[usize], parent: Option<Id>, by: usize) {
        self.closures.extend(gpus.iter().map(|&gpu| Closure { gpu, parent, by }));
    }
}
