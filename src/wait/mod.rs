//! The loop that joins the driver, the ledger and the policy: look, then take or rest.

mod bounds;
mod entry;
mod look;
mod rest;
mod take;
mod tell;
mod watch;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::time::Duration;

use self::entry::QueueEntry;
use self::look::{Look, Streaks};
use self::take::{Gathered, Taking};
use self::tell::Delay;
use crate::error::{Error, Result};
use crate::gpu::reader::Reader;
use crate::gpu::visible::VisibleGpus;
use crate::gpu::{Gpu, Snapshot};
use crate::grant::{Id, Uuid};
use crate::keeper::KeeperHandle;
use crate::ledger::format::{ClaimKind, ClaimRecord, Label};
use crate::ledger::{Ledger, OwnedRecord};
use crate::policy::Decision;
use crate::request::{HoldMode, Ids, WaitOptions};
use crate::sys::process::Identity;
use crate::sys::signals::Signals;
use crate::units::Moment;
use crate::view::reporter::Reporter;

/// How long the one look of `--no-wait` may take. A driver without persistence mode needs seconds.
const SINGLE_LOOK: Duration = Duration::from_secs(20);
/// How long errors of the driver are retried.
const GRACE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(250);
/// A closure outlasts its cause by this much. The children of a killed job look like strangers for
/// a moment, and a new generation of overtakers must not slip in then.
const LINGER: Duration = Duration::from_secs(1);

/// What to wait for, and what claim to make of it.
pub struct ClaimSpec<'a> {
    pub options: &'a WaitOptions,
    pub kind: ClaimKind,
    pub label: Label,
    pub arrived: Moment,
    /// The claim lasts as long as this process.
    pub holder: Option<Identity>,
    /// The claim lasts this long, but not past `latest_end`.
    pub span: Option<Duration>,
    pub latest_end: Moment,
    pub hold: Option<HoldMode>,
    pub keep_warm: bool,
    pub ids: Ids,
    /// GPUs that an earlier wish of ours has got.
    pub taken: Vec<Uuid>,
}

impl<'a> ClaimSpec<'a> {
    /// For a claim that lasts as long as this process.
    pub fn new(options: &'a WaitOptions, kind: ClaimKind, program: &str) -> Self {
        Self {
            options,
            kind,
            label: Label::new(program, options.name.as_deref()),
            arrived: Moment::now(),
            holder: Some(Identity::of(std::process::id())),
            span: None,
            latest_end: Moment::NEVER,
            hold: None,
            keep_warm: false,
            ids: Ids::Auto,
            taken: Vec::new(),
        }
    }

    fn needs_keeper(&self) -> bool {
        self.hold.is_some() || self.kind == ClaimKind::Reservation
    }
}

/// Dropping this gives everything back.
pub struct Granted {
    pub id: Id,
    pub keeper: Option<KeeperHandle>,
    pub claim: OwnedRecord,
    pub record: ClaimRecord,
    /// How many healthy GPUs it was chosen from.
    pub usable: usize,
    pub snapshot: Snapshot,
    pub waited: Option<Duration>,
}

impl Granted {
    /// The line that tells the user, beginning with `verb`.
    pub fn describe(&self, verb: &str) -> String {
        crate::view::grant::line(verb, &self.gpus(), &self.record, self.waited)
    }

    /// In the order of the record's shares.
    pub fn gpus(&self) -> Vec<&Gpu> {
        self.record
            .gpus
            .iter()
            .filter_map(|share| Some(&self.snapshot.gpus[self.snapshot.position(&share.uuid)?]))
            .collect()
    }
}

struct Wait<'a> {
    spec: &'a ClaimSpec<'a>,
    signals: &'a Signals,
    reporter: &'a Reporter,
    path: PathBuf,
    deadline: Moment,
    entry: QueueEntry,
    reader: Option<Reader>,
    keeper: Option<KeeperHandle>,
    gathered: Option<Gathered>,
    fence: Option<VisibleGpus>,
    /// The GPUs that we may use and that have no fault.
    usable: Vec<Uuid>,
    streaks: Streaks,
    /// When we last had cause to close GPUs.
    closed: Moment,
    failing_since: Option<Moment>,
    /// Processes whose exit has woken us already.
    ended: Vec<u32>,
    /// Runs ahead of the clock while changes of memory keep waking us.
    stirred: Moment,
    look_cost: Duration,
    /// Why we wait, for the message on giving up.
    reason: RefCell<String>,
    has_said_so: Cell<bool>,
}

pub fn until_granted(spec: &ClaimSpec<'_>, signals: &Signals, reporter: &Reporter) -> Result<Granted> {
    // First, so that the driver starts while we do the rest.
    let reader = Reader::start()?;
    let path = Ledger::path();
    let mut wait = Wait {
        spec,
        signals,
        reporter,
        deadline: spec.options.timeout.map_or(Moment::NEVER, |timeout| spec.arrived + timeout).min(spec.latest_end),
        path,
        entry: QueueEntry::new(spec.options, spec.label.clone(), spec.arrived),
        reader: Some(reader),
        keeper: None,
        gathered: None,
        fence: None,
        usable: Vec::new(),
        streaks: Streaks::default(),
        closed: Moment(0),
        failing_since: None,
        ended: Vec::new(),
        stirred: Moment(0),
        look_cost: Duration::ZERO,
        reason: RefCell::default(),
        has_said_so: Cell::new(false),
    };
    let outcome = wait.run();
    reporter.clear();
    if outcome.is_err() && wait.entry.has_waited() {
        wait.entry.leave();
        (wait.gathered, wait.keeper) = (None, None);
        if wait.reader.is_some() {
            wait.entry.announce(&Ledger::open(&wait.path).and_then(|ledger| ledger.tickets()).unwrap_or_default());
        }
    }
    outcome
}

impl Wait<'_> {
    fn run(&mut self) -> Result<Granted> {
        loop {
            self.show_life();
            if let Some(holder) =
                self.spec.holder.filter(|holder| holder.pid != std::process::id() && !holder.is_alive())
            {
                return Err(Error::failed(format!("there is no process {}", holder.pid))
                    .hint("--pid must name one that outlasts the wait, like $$"));
            }
            let began = Moment::now();
            let delay = match self.look()? {
                Ok(look) => {
                    (self.failing_since, self.look_cost) = (None, look.taken - began);
                    match self.act(look)? {
                        Taking::Granted(granted) => return Ok(*granted),
                        Taking::Again => None,
                        Taking::Delay(delay) => Some(delay),
                    }
                }
                Err(delay) => Some(delay),
            };
            if let Some(delay) = delay {
                self.suffer(delay)?;
            }
            if self.patience().has_passed() {
                return Err(self.give_up());
            }
        }
    }

    fn act(&mut self, look: Look) -> Result<Taking> {
        // A libcuda that cannot be used must fail now, not after the wait.
        let patience = self.patience();
        self.start_keeper()?;
        if let Some(keeper) = &mut self.keeper {
            keeper.ready(self.signals, patience)?;
        }
        if self.wanted(&look).is_some() {
            return self.take(look);
        }
        if self.is_single_look() {
            self.tell_reason(&look);
            return Err(self.give_up());
        }
        self.note_closures(&look);
        // Nobody could ring us before we were filed, so we may have missed a change.
        if !self.entry.file(&look.ledger)? || self.spec.options.interval.is_some() {
            self.tell_reason(&look);
            self.rest(look)?;
        }
        Ok(Taking::Again)
    }

    fn suffer(&mut self, delay: Delay) -> Result<()> {
        if let Delay::Passing(error) = &delay {
            let grace = if self.is_single_look() { RETRY * 2 } else { GRACE };
            if (*self.failing_since.get_or_insert_with(Moment::now) + grace).has_passed() {
                return Err(error.clone());
            }
            self.reader = None;
            self.streaks.forget();
        } else if self.is_single_look() {
            self.tell(&delay);
            return Err(self.give_up());
        } else if self.fence.is_some() {
            self.entry.file(&Ledger::open(&self.path)?)?;
        }
        self.tell(&delay);
        self.signals.sleep(&[], Moment::after(RETRY).min(self.patience())).map(drop)
    }

    fn note_closures(&mut self, look: &Look) {
        match self.own_decision(look) {
            Some(Decision::Wait { closes, .. }) if !closes.is_empty() => {
                (self.entry.waiter.record.closes, self.closed) = (look.uuids(closes.iter().copied()), Moment::now());
            }
            _ if (self.closed + LINGER + self.spec.options.interval.unwrap_or(LINGER)).has_passed() => {
                self.entry.waiter.record.closes.clear()
            }
            _ => {}
        }
    }

    fn start_keeper(&mut self) -> Result<()> {
        if self.spec.needs_keeper() && self.keeper.is_none() {
            self.keeper = Some(KeeperHandle::start(&self.usable, &self.path)?);
        }
        Ok(())
    }

    /// A keeper gives back what it has gathered when it hears nothing from us.
    fn show_life(&mut self) {
        self.entry.touch();
        let is_unfiled = self.gathered.as_ref().is_some_and(|gathered| !gathered.claim.is_filed());
        if is_unfiled || self.keeper.as_ref().is_some_and(KeeperHandle::has_given_up) {
            (self.keeper, self.gathered) = (None, None);
        }
        if let (Some(keeper), Some(gathered)) = (&self.keeper, &self.gathered) {
            keeper.ping();
            gathered.claim.touch();
        }
    }

    fn is_single_look(&self) -> bool {
        self.spec.options.timeout == Some(Duration::ZERO)
    }

    /// Until when the driver and the ledger's lock are waited for.
    fn patience(&self) -> Moment {
        if self.is_single_look() { self.spec.arrived + SINGLE_LOOK } else { self.deadline }
    }
}
