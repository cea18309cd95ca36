//! Reads the ledger and the driver.

use super::bounds::{self, Bounds, Limits};
use super::context::Context;
use super::delay::{Attempt, Delay};
use super::driver::DriverLink;
use super::enclosing::Enclosing;
use super::entry::QueueEntry;
use super::look::Look;
use super::records::CachedRecords;
use super::{after, machine, sizing};
use crate::error::Error;
use crate::gpu::nvidia::nvml::Extras;
use crate::gpu::reader::Reader;
use crate::gpu::visible::VisibleGpus;
use crate::ledger::{Entries, Ledger};
use crate::owners;
use crate::policy::Plan;
use crate::settings;
use crate::timing::SHORT_TICK;
use crate::units::{Mib, Moment};

pub struct Observer<'a> {
    cx: Context<'a>,
    pub driver: DriverLink<'a>,
    /// Worked out once: a card that is lost later must not shift the meaning of an inherited index.
    visible: Option<VisibleGpus>,
    /// The last look found no keeper holding memory.
    saw_nothing_held: bool,
}

impl<'a> Observer<'a> {
    pub fn new(cx: Context<'a>, reader: Option<Reader>) -> Self {
        Self { cx, driver: DriverLink::new(cx, reader), visible: None, saw_nothing_held: false }
    }

    pub fn has_looked(&self) -> bool {
        self.visible.is_some()
    }

    /// Also brings what `entry` asks for up to date.
    pub fn observe(&mut self, entry: &mut QueueEntry, has_gathered: bool) -> Attempt<Look> {
        let (cx, began) = (self.cx, Moment::now());
        let has_load = cx.spec.options.request.max_util.is_some();
        let (extras, reader) = (self.extras(has_load), &*self.driver.open()?);
        // The ledger comes first: a job that it shows as ended has then returned its memory in the snapshot, and
        // what it shows as held is missing there. A waiter saves time by reading both at once where nothing is held.
        // At worst it takes the memory of a job that ends just then for a stranger's, and is woken again.
        let is_at_once = self.saw_nothing_held && entry.has_waited();
        let order_if = |is_due: bool| _ = is_due.then(|| reader.order(extras));
        order_if(is_at_once);
        let (settings, ledger) = (settings::read()?, Ledger::open(cx.ledger_path)?);
        let mut entries = ledger.entries_before(|| order_if(!is_at_once))?;
        let (mut snapshot, mut taken) = self.driver.collect(extras)?;
        self.saw_nothing_held = entries.claims.iter().flat_map(|claim| &claim.kept).all(|kept| kept.held == Mib::ZERO);
        if is_at_once && !self.saw_nothing_held {
            (snapshot, taken) = self.driver.snapshot(extras)?;
        }
        // A driver may take seconds to start, in which earlier arrivals have taken their places.
        if taken - began > SHORT_TICK {
            entries = Entries { claims: entries.claims, ..ledger.entries()? };
        }

        let enclosing = Enclosing::find(cx.spec, &entries.claims);
        let visible = match &mut self.visible {
            Some(visible) => visible,
            empty => empty.insert(bounds::inherited(cx, &snapshot, enclosing.parent.is_some())?),
        };
        let as_typed = Limits { spec: cx.spec, request: &cx.spec.options.request, visible, settings: &settings };
        let guess = cx.spec.sizing.map(|sizing| sizing.follow(&ledger, &entries)).transpose()?;
        let sized = guess.map(|guess| sizing::request_for(guess, as_typed, &enclosing, &snapshot));
        let limits = Limits { request: sized.as_ref().unwrap_or(as_typed.request), ..as_typed };
        entry.waiter.record.request = Some(limits.request.clone());
        let mut bounds = Bounds::check(limits, &enclosing, &snapshot, entry.has_waited())?;
        let replaced = cx.spec.replaced(&entries.claims, &bounds.allowed);
        bounds = bounds.beside_callers(limits, replaced, &snapshot)?;
        if let Some(replaced) = replaced {
            bounds = bounds.stay_on(replaced, &cx.spec.options.request, &entries.claims, &snapshot);
        }
        let record = &mut entry.waiter.record;
        record.replaces = cx.spec.replaced(&entries.claims, &bounds.allowed).map(|claim| claim.id);
        record.processes = cx.spec.processes(&snapshot, &entries.claims);
        record.machine_quota = settings.quota.filter(|_| bounds.parent.is_none());
        record.runs_under = enclosing.ancestors.iter().filter(|_| bounds.parent.is_none()).map(|it| it.id).collect();
        entry.await_jobs(after::awaited(cx.spec, entry, &ledger)?);
        entry.ask_for(&snapshot, &entries.claims, &bounds, has_gathered);
        let (us, owners) = (entry.waiter.ticket, owners::find(&snapshot, &entries.claims));
        machine::apply_settings(&settings, &snapshot, &owners, &mut entries);
        let (records, bars) = (CachedRecords::new(ledger.clone()), bounds.bars);
        Ok(Look {
            us,
            ledger,
            entries,
            records,
            snapshot,
            has_load,
            began,
            taken,
            owners,
            settings,
            bars,
            plan: Plan::default(),
        })
    }

    /// Reads the claims and the driver again, and leaves the queue and the plan as they were.
    pub fn refresh(&mut self, look: &mut Look, with_load: bool) -> Attempt<()> {
        look.entries.set_claims(look.ledger.claims()?);
        let (snapshot, taken) = self.driver.snapshot(self.extras(with_load))?;
        if !snapshot.gpus.iter().map(|gpu| &gpu.uuid).eq(look.snapshot.gpus.iter().map(|gpu| &gpu.uuid)) {
            return Err(Delay::Passing(Error::no_gpu("the driver's list of GPUs keeps changing")).into());
        }
        look.owners = owners::find(&snapshot, &look.entries.claims);
        machine::apply_settings(&look.settings, &snapshot, &look.owners, &mut look.entries);
        (look.snapshot, look.taken, look.has_load) = (snapshot, taken, with_load);
        Ok(())
    }

    fn extras(&self, load: bool) -> Extras {
        Extras { load, links: self.cx.spec.options.request.count.is_several() }
    }
}
