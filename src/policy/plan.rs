//! Plays the whole queue through, in order of turns, against one snapshot.
//!
//! Every waiter computes the same plan, and acts only on its own part of it.

use std::borrow::Cow;

use super::card::{Card, Tenant};
use super::choose::{self, Candidate};
use super::fit::{self, Asker};
use super::input::Scene;
use super::never;
use super::order::{self, Turns};
use super::verdict::{Decision, Obstacle, Placement, Reason, Verdict, Who};
use crate::grant::{Id, Uuid};
use crate::ledger::format::{Kind, Place, Ticket, Turn};
use crate::units::{Mib, Moment};

/// Which GPUs have qualified long enough for one waiter's `--stable-for`. Only that waiter knows.
pub type Settled<'a> = Option<(Id, &'a dyn Fn(&Uuid) -> bool)>;

struct Closure {
    gpu: usize,
    /// It binds only those who draw on the same claim, or on none.
    parent: Option<Id>,
    by: usize,
}

struct Table<'a> {
    scene: &'a Scene<'a>,
    settled: Settled<'a>,
    cards: Vec<Card<'a>>,
    closures: Vec<Closure>,
    turns: Turns,
    /// Advances with each grant, so that the plan's grants have an order.
    now: Moment,
    verdicts: Vec<Verdict>,
}

/// One waiter, as its turn comes.
struct Player<'a> {
    line: usize,
    ticket: Ticket,
    place: Place,
    asker: Asker<'a>,
    /// Positions in the snapshot.
    allowed: Vec<usize>,
    least: usize,
    most: usize,
}

/// A verdict for each line's head, and for those behind it up to the first that must wait.
pub fn plan<'a>(scene: &'a Scene<'a>, settled: Settled<'a>) -> Vec<Verdict> {
    let lines = &scene.entries.lines;
    let mut table = Table {
        scene,
        settled,
        cards: Card::all(scene),
        closures: Vec::new(),
        turns: scene.entries.turns.clone(),
        now: scene.now,
        verdicts: Vec::new(),
    };
    let mut next = vec![0; lines.len()];
    let mut is_done = vec![false; lines.len()];
    'reorder: loop {
        let current: Vec<(Ticket, &[Uuid])> =
            lines.iter().zip(&next).map(|(line, &n)| (line.tickets[n], &line.head.record.allowed[..])).collect();
        let places = order::places(&current, &table.turns);
        let mut waiting: Vec<usize> = (0..lines.len()).filter(|&line| !is_done[line]).collect();
        waiting.sort_by_key(|&line| (places[line], current[line].0));
        for line in waiting {
            let takes_turn = table.play(line, current[line].0, places[line]);
            is_done[line] = !takes_turn || next[line] + 1 == lines[line].tickets.len();
            if takes_turn {
                next[line] += usize::from(!is_done[line]);
                continue 'reorder;
            }
        }
        return table.verdicts;
    }
}

impl<'a> Table<'a> {
    /// Returns whether the waiter gets its GPUs.
    fn play(&mut self, line: usize, ticket: Ticket, place: Place) -> bool {
        let Scene { snapshot, entries, .. } = self.scene;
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
        let asker = Asker { request, user: ticket.user, parent };
        let player = Player { line, ticket, place, asker, allowed: positions(&record.allowed), least, most };

        let (candidates, reason) = self.survey(&player);
        let qualifying = candidates.iter().map(|candidate| candidate.gpu).collect();
        let takes_turn = candidates.len() >= least;
        let decision = if takes_turn {
            self.grant(&player, &candidates, reason)
        } else {
            let closes = self.starved_of(&player);
            let gathers = if is_head && request.gather { self.gather(&player, candidates) } else { Vec::new() };
            self.close(if closes.is_empty() { &its_own_word } else { &closes }, parent, line);
            Decision::Wait { reason, closes, gathers, is_settling: false }
        };
        self.verdicts.push(Verdict { waiter: ticket.id, line, place, decision, qualifying });
        takes_turn
    }

    /// The GPUs that the player could take now, best first, and what holds of each.
    fn survey(&self, player: &Player<'_>) -> (Vec<Candidate>, Reason) {
        let mut candidates = Vec::new();
        let mut each = Vec::new();
        for &gpu in &player.allowed {
            let without_gathered = self.cards[gpu].without(|tenant| tenant.id == player.ticket.id);
            let found = self.consider(player, gpu, without_gathered.as_ref().unwrap_or(&self.cards[gpu]));
            candidates
                .extend(found.map(|candidate| Candidate { is_gathered: without_gathered.is_some(), ..candidate }));
            each.push((gpu, found.err()));
        }
        choose::rank(&mut candidates, player.asker.request, self.scene.snapshot);
        (candidates, Reason { each, needed: player.least })
    }

    fn consider(&self, player: &Player<'_>, gpu: usize, card: &Card<'_>) -> Result<Candidate, Obstacle> {
        let mut offer = fit::offer(card, player.asker, self.now)?;
        match self.closures.iter().find(|closure| closure.gpu == gpu && closure.parent == player.asker.parent) {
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
    fn grant(&mut self, player: &Player<'_>, candidates: &[Candidate], mut reason: Reason) -> Decision {
        let snapshot = self.scene.snapshot;
        let is_settled = |gpu: usize| {
            self.settled.is_none_or(|(id, is_settled)| id != player.ticket.id || is_settled(&snapshot.gpus[gpu].uuid))
        };
        let ready: Vec<Candidate> = candidates.iter().copied().filter(|candidate| is_settled(candidate.gpu)).collect();
        let starts = ready.len() >= player.least;
        let pool = if starts { &ready } else { candidates };
        let chosen = choose::best_set(pool, player.most.min(pool.len()), snapshot);
        let placements = choose::promise(&chosen, player.asker.request, snapshot);
        for (gpu, obstacle) in &mut reason.each {
            *obstacle = obstacle.or((!is_settled(*gpu)).then_some(Obstacle::Settling));
        }
        self.now = Moment(self.now.0 + 1);
        self.seat(player, &placements, Kind::Job);
        let (arrived, granted) = (player.ticket.arrived, self.now);
        let turns = placements.iter().map(|placement| Turn {
            uuid: snapshot.gpus[placement.gpu].uuid.clone(),
            arrived,
            granted,
        });
        self.turns.entry(player.ticket.user).or_default().extend(turns);
        if starts {
            return Decision::Start { placements, reason };
        }
        let gathered: Vec<Candidate> = chosen.into_iter().filter(|candidate| candidate.is_gathered).collect();
        let gathers = choose::promise(&gathered, player.asker.request, snapshot);
        Decision::Wait { reason, closes: Vec::new(), gathers, is_settling: true }
    }

    fn seat(&mut self, player: &Player<'_>, placements: &[Placement], kind: Kind) {
        for placement in placements {
            let card = &mut self.cards[placement.gpu];
            if let Some(without_gathered) = card.without(|tenant| tenant.id == player.ticket.id) {
                *card = without_gathered;
            }
            card.admit(Tenant {
                id: player.ticket.id,
                who: Who::Waiter(player.line),
                user: player.ticket.user,
                kind,
                parent: placement.parent,
                place: player.place,
                granted: self.now,
                promise: placement.mib,
                whole: placement.whole,
                used: Mib::ZERO,
                held: Mib::ZERO,
                has_reached_cuda: false,
            });
        }
    }

    /// The GPUs to close, if the player could start but for jobs that overtook it.
    fn starved_of(&self, player: &Player<'_>) -> Vec<usize> {
        let has_played = |id: Id| self.verdicts.iter().any(|verdict| verdict.waiter == id);
        let overtook = |tenant: &Tenant| match tenant.kind {
            _ if player.asker.parent.is_some_and(|parent| tenant.parent != Some(parent)) => false,
            Kind::Gathering => !has_played(tenant.id),
            _ => matches!(tenant.who, Who::Claim(_)) && tenant.place > player.place,
        };
        let mut within_reach: Vec<(Option<Moment>, usize)> = Vec::new();
        for &gpu in &player.allowed {
            let card = &self.cards[gpu];
            let cleared = card.without(overtook).map_or(Cow::Borrowed(card), Cow::Owned);
            let others = || card.tenants().iter().filter(|tenant| overtook(tenant) && tenant.id != player.ticket.id);
            // The load may be the overtakers' too.
            let is_loaded_by_them =
                |obstacle: Obstacle| matches!(obstacle, Obstacle::Loaded { .. }) && others().next().is_some();
            if self.consider(player, gpu, &cleared).map_or_else(is_loaded_by_them, |_| true) {
                let is_ready = self.consider(player, gpu, card).is_ok();
                within_reach.push((others().map(|tenant| tenant.granted).max().filter(|_| !is_ready), gpu));
            }
        }
        if within_reach.len() < player.least {
            return Vec::new();
        }
        // Closed GPUs get no newer overtakers, so this choice moves only to GPUs that will be free sooner.
        within_reach.sort_unstable();
        let mut closes: Vec<usize> = within_reach.into_iter().take(player.least).map(|(_, gpu)| gpu).collect();
        closes.sort_unstable();
        closes
    }

    /// What the player should hold meanwhile. It adds nothing while another waiter has gathered any
    /// GPU that it may use, so whoever added last waits for no gatherer, and there is no deadlock.
    fn gather(&mut self, player: &Player<'_>, mut candidates: Vec<Candidate>) -> Vec<Placement> {
        let is_rival = |tenant: &Tenant| tenant.kind == Kind::Gathering && tenant.id != player.ticket.id;
        if player.allowed.iter().any(|&gpu| self.cards[gpu].tenants().iter().any(is_rival)) {
            candidates.retain(|candidate| candidate.is_gathered);
        }
        let placements = choose::promise(&candidates, player.asker.request, self.scene.snapshot);
        self.seat(player, &placements, Kind::Gathering);
        placements
    }

    fn close(&mut self, gpus: &[usize], parent: Option<Id>, by: usize) {
        self.closures.extend(gpus.iter().map(|&gpu| Closure { gpu, parent, by }));
    }
}
