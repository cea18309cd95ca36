//! Sleeping between looks, for exactly as long as nothing that matters happens.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::after;
use super::context::Context;
use super::decide::Decider;
use super::driver::DriverLink;
use super::entry::{QueueEntry, Standing};
use super::exits::{Coverage, Exits};
use super::holding::Holding;
use super::look::Look;
use super::prompt::{Prompter, Waking};
use super::schedule::{self, Situation};
use crate::error::Result;
use crate::grant::Uuid;
use crate::ledger::Ledger;
use crate::policy::Decision;
use crate::settings::{self, Settings};
use crate::sys::process::pidfd;
use crate::sys::startup::trim_heap;
use crate::timing::{HEARTBEAT, RELIEF_TICK, SHORT_TICK, TICK};
use crate::units::Moment;

/// Memory that keeps changing to no avail wakes us this often in a row, and then once in `SHORT_TICK`.
const BURST: u32 = 20;

/// What has to be kept alive, or let go, during a sleep.
pub struct Upkeep<'a, 'b> {
    pub entry: &'b mut QueueEntry,
    pub driver: &'b mut DriverLink<'a>,
    pub holding: &'b mut Holding<'a>,
}

impl Upkeep<'_, '_> {
    fn heartbeat(&mut self) {
        self.entry.touch();
        self.holding.heartbeat();
    }

    /// Those who may be next keep NVML and CUDA open, so that they and those after them start at once.
    fn stay_ready(&mut self, gpus: &[Uuid]) -> Result<()> {
        // A keeper that cannot be started now is started when it is needed.
        let _ = self.holding.start_keeper(gpus);
        self.holding.start_plain_keeper();
        self.driver.keep_open()
    }
}

pub struct Sleeper<'a> {
    cx: Context<'a>,
    pub prompter: Prompter,
    exits: Exits,
    /// Runs ahead of the clock while changes of memory keep waking us.
    stirred: Moment,
    /// The last sleep ended only because somebody said that it is our turn.
    was_prompted: bool,
    /// As the last look had them.
    settings: Settings,
}

impl<'a> Sleeper<'a> {
    pub fn new(cx: Context<'a>) -> Self {
        Self {
            cx,
            prompter: Prompter::default(),
            exits: Exits::default(),
            stirred: Moment(0),
            was_prompted: false,
            settings: Settings::default(),
        }
    }

    /// Returns when the next look is due.
    pub fn sleep(
        &mut self,
        look: Look,
        standing: Standing,
        decider: &mut Decider,
        mut upkeep: Upkeep<'_, '_>,
    ) -> Result<()> {
        let is_settling = matches!(look.own_decision(), Some(Decision::Wait { is_settling: true, .. }));
        let keeps_gpus =
            is_settling || upkeep.holding.gathered.is_some() || !upkeep.entry.waiter.record.closes.is_empty();
        let was_prompted = std::mem::take(&mut self.was_prompted);
        self.settings.clone_from(&look.settings);
        let next_prompt = match standing {
            Standing::Watcher => {
                self.prompter.prompt(&look, if was_prompted { Waking::IfChanged } else { Waking::All })?
            }
            // Those who cannot be next leave it to the others to keep time.
            Standing::Follower { backlog: 1.., .. } if !was_prompted && !keeps_gpus => Moment::NEVER,
            Standing::Follower { .. } => self.prompter.prompt(&look, Waking::Nobody)?,
        };
        let next_look = self.cx.spec.options.interval.map(|interval| (look.taken + interval, look.ledger.clone()));

        if matches!(standing, Standing::Follower { .. }) && !keeps_gpus {
            decider.stop_watching();
            let (usable, ledger) = (look.usable(), look.ledger.clone());
            drop(look);
            self.follow(&usable, ledger, standing, next_prompt, &mut upkeep)?;
        } else {
            upkeep.stay_ready(&look.usable())?;
            if next_look.is_none() {
                let until = next_prompt.min(decider.next_due(&look));
                self.watch(look, matches!(standing, Standing::Watcher), until, &upkeep)?;
            }
        }
        next_look.map_or(Ok(()), |(next_look, ledger)| self.pause(next_look, &ledger, &mut upkeep))
    }

    /// Whether something has changed that nobody wakes us for: the settings, or the jobs that we await.
    fn is_outdated(&self, entry: &QueueEntry, ledger: &Ledger) -> Result<bool> {
        Ok(settings::read()? != self.settings
            || after::awaited(self.cx.spec, entry, ledger)? != entry.waiter.record.after)
    }

    /// Until a wake-up, the exit of a job or a GPU process, or memory coming free.
    fn watch(&mut self, look: Look, is_watcher: bool, until: Moment, upkeep: &Upkeep<'_, '_>) -> Result<()> {
        let situation = Situation {
            us: look.us,
            is_watcher,
            look_cost: look.taken - look.began,
            must_see_breaks: !self.cx.spec.options.stable_for.is_zero(),
            has_more_to_say: self.cx.reporter.has_more_to_say(),
            is_restless: self.stirred > Moment::after(SHORT_TICK * BURST),
        };
        let schedule = schedule::watching(&look.input(), &look.plan.verdicts, situation);
        let next_poll = match self.exits.watch(schedule.exits) {
            Coverage::All => Moment::NEVER,
            Coverage::Partial => Moment::after(schedule::affordable(SHORT_TICK, situation.look_cost)),
            Coverage::Ended => return Ok(()),
        };
        let until = until.min(schedule.until).min(next_poll).min(self.cx.spec.deadline());
        let mut sources = self.exits.sources();
        let memory = sources.len();
        sources.extend(upkeep.driver.watch(schedule.memory).into_iter().chain(upkeep.entry.wake_socket()));
        sources.extend(&self.cx.spec.siblings);
        let (ledger, stamp) = (look.ledger.clone(), look.ledger.stamp());
        drop(look);
        let woken_by = loop {
            let woken_by = self.cx.signals.sleep(&sources, until.min(Moment::after(tick(upkeep.entry, HEARTBEAT))))?;
            // Those in other network namespaces cannot wake us.
            if woken_by.is_some() || until.has_passed() || ledger.stamp() != stamp || !upkeep.entry.is_filed() {
                break woken_by;
            } else if self.is_outdated(upkeep.entry, &ledger)? {
                break None;
            }
            upkeep.entry.touch();
            trim_heap();
        };
        self.exits.finish(woken_by);
        if woken_by == Some(memory) {
            self.stirred = self.stirred.max(Moment::now()) + SHORT_TICK;
        }
        let wakes = upkeep.entry.receive();
        self.was_prompted = woken_by > Some(memory) && wakes.your_turn && !wakes.queue_changed;
        Ok(())
    }

    /// Sleeps through everything but signals, the timeout, and a change in what we may ask for.
    fn pause(&self, until: Moment, ledger: &Ledger, upkeep: &mut Upkeep<'_, '_>) -> Result<()> {
        let until = until.min(self.cx.spec.deadline());
        while !until.has_passed() && !self.is_outdated(upkeep.entry, ledger)? {
            self.cx.signals.sleep(&[], until.min(Moment::after(TICK)))?;
            upkeep.heartbeat();
            self.cx.reporter.tick();
        }
        Ok(())
    }

    /// Leaves the watching to the watcher. Each follower checks only on the one ahead of it, which
    /// is enough: while that one is awake, somebody watches.
    fn follow(
        &mut self,
        usable: &[Uuid],
        mut ledger: Ledger,
        mut standing: Standing,
        until: Moment,
        upkeep: &mut Upkeep<'_, '_>,
    ) -> Result<()> {
        let (Context { signals, reporter, spec, ledger_path, .. }, looked) = (self.cx, Moment::now());
        while let Standing::Follower { ahead, is_next, backlog } = standing {
            if backlog == 0 || is_next {
                upkeep.stay_ready(usable)?;
            } else {
                upkeep.driver.close();
                upkeep.holding.release();
            }
            trim_heap();
            let until = until.min(spec.deadline()).min(looked + schedule::following(backlog, reporter.is_live()));
            let (entry, exit) = (&*upkeep.entry, ahead.pid.and_then(|pid| pidfd(pid).ok()));
            let sources: Vec<BorrowedFd<'_>> =
                exit.iter().map(AsFd::as_fd).chain(entry.wake_socket()).chain(spec.siblings.iter().copied()).collect();
            let tick = tick(entry, if is_next { RELIEF_TICK } else { HEARTBEAT });
            while signals.sleep(&sources, until.min(Moment::after(tick)))?.is_none() && !until.has_passed() {
                entry.touch();
                reporter.tick();
                if !ledger.was_heard_from(ahead.ticket) || !entry.is_filed() || self.is_outdated(entry, &ledger)? {
                    break;
                }
            }
            upkeep.heartbeat();
            self.was_prompted = upkeep.entry.receive().your_turn;
            let is_relief_due = is_next && !ledger.was_heard_from(ahead.ticket);
            if self.was_prompted || is_relief_due || until.has_passed() || spec.has_lost_sibling() {
                break;
            }
            ledger = Ledger::open(ledger_path)?;
            if self.is_outdated(upkeep.entry, &ledger)? || upkeep.entry.file(&ledger)? {
                break;
            }
            standing = upkeep.entry.standing(&ledger, &ledger.tickets()?)?;
        }
        Ok(())
    }
}

/// One that awaits other jobs asks after them more often than `usual`.
fn tick(entry: &QueueEntry, usual: Duration) -> Duration {
    if entry.has_joined() { usual } else { usual.min(TICK) }
}
