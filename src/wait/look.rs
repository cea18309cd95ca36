//! One look at the ledger and the driver, and what the policy makes of it.

use std::collections::HashMap;
use std::time::Duration;

use super::{Delay, Wait, bounds};
use crate::error::{Error, Result};
use crate::gpu::nvidia::nvml::{DriverFailure, Extras};
use crate::gpu::reader::{Answer, Reader};
use crate::gpu::{Fault, Snapshot};
use crate::grant::Uuid;
use crate::ledger::{Entries, Ledger, Line, Reach};
use crate::owners::{self, Owners};
use crate::policy::never::{self, Never};
use crate::policy::{self, Decision, PolicyInput, Verdict};
use crate::units::Moment;
use crate::view;

const SLOW_DRIVER: Duration = Duration::from_secs(2);

pub struct Look {
    pub ledger: Ledger,
    pub entries: Entries,
    pub snapshot: Snapshot,
    pub taken: Moment,
    pub owners: Owners,
    /// Why each GPU is out of bounds, if it is.
    pub bars: Vec<Option<String>>,
    pub verdicts: Vec<Verdict>,
}

impl Look {
    pub fn input(&self) -> PolicyInput<'_> {
        PolicyInput { snapshot: &self.snapshot, entries: &self.entries, owners: &self.owners, now: self.taken }
    }

    pub fn uuids(&self, gpus: impl IntoIterator<Item = usize>) -> Vec<Uuid> {
        gpus.into_iter().map(|gpu| self.snapshot.gpus[gpu].uuid.clone()).collect()
    }
}

/// Since when each GPU has qualified without a break.
#[derive(Default)]
pub struct Streaks(HashMap<Uuid, Moment>);

impl Streaks {
    /// When the next GPU will have qualified for `span`.
    pub fn next_ripe(&self, span: Duration) -> Moment {
        self.0.values().map(|&since| since + span).filter(|ripe| !ripe.has_passed()).min().unwrap_or(Moment::NEVER)
    }

    /// Time in which we did not watch does not count.
    pub fn forget(&mut self) {
        self.0.clear();
    }
}

macro_rules! answered {
    ($answer:expr) => {
        match $answer {
            Answer::Got(value) => value,
            Answer::Late => return Ok(Err(Delay::DriverSilent)),
            Answer::Failed(failure @ DriverFailure::Passing(_)) => return Ok(Err(Delay::Passing(failure.into()))),
            Answer::Failed(failure) => return Err(failure.into()),
        }
    };
}

impl Wait<'_> {
    pub(super) fn look(&mut self) -> Result<std::result::Result<Look, Delay>> {
        let look = self.read(false)?;
        // The load takes milliseconds to read, and matters only where there is a choice.
        let has_choice = |look: &Look| match self.own_decision(look) {
            Some(Decision::Start { placements, reason }) => reason.qualifying() > placements.len(),
            _ => false,
        };
        match look {
            Ok(look) if has_choice(&look) && look.snapshot.gpus.iter().all(|gpu| gpu.load.is_none()) => self.read(true),
            look => Ok(look),
        }
    }

    fn read(&mut self, breaks_ties: bool) -> Result<std::result::Result<Look, Delay>> {
        let mut reader = self.reader.take().map_or_else(Reader::start, Ok)?;
        answered!(self.hear_out(|until| reader.ready(self.signals, until))?);
        // The ledger comes first. A job that it shows as ended has then returned its memory in the snapshot.
        let ledger = Ledger::open(&self.path)?;
        let mut entries = ledger.entries(Some(&self.entry.waiter))?;
        let limits_load =
            |line: &Line| line.head.record.request.as_ref().is_some_and(|request| request.max_util.is_some());
        let load = breaks_ties || entries.lines.iter().any(limits_load);
        reader.order(Extras { load, links: self.spec.options.request.count.is_several() });
        let (snapshot, taken) = answered!(self.hear_out(|until| reader.collect(self.signals, until))?);
        self.reader = Some(reader);

        let parent = bounds::parent(&entries);
        let patience = self.patience();
        let fence = match &mut self.fence {
            Some(fence) => fence,
            empty => empty.insert(bounds::fence(
                self.spec,
                &snapshot,
                parent.is_some(),
                self.signals,
                patience,
                self.reporter,
            )?),
        };
        let bars: Vec<Option<String>> =
            snapshot.gpus.iter().map(|gpu| bounds::bar(self.spec, fence, parent, gpu)).collect();
        let allowed: Vec<Uuid> =
            snapshot.gpus.iter().zip(&bars).filter(|(_, bar)| bar.is_none()).map(|(gpu, _)| gpu.uuid.clone()).collect();
        if let Err(never) = never::check(&self.spec.options.request, &allowed, parent, &snapshot) {
            let error: Error = view::never::explain(&never, &snapshot, &bars, parent.is_some());
            let is_unreadable = snapshot.gpus.iter().any(|gpu| matches!(gpu.fault, Some(Fault::Unreadable(_))));
            let may_pass = is_unreadable || (self.entry.has_waited() && !matches!(never, Never::TooLarge { .. }));
            return if may_pass { Ok(Err(Delay::Passing(error))) } else { Err(error) };
        }
        bounds::check_options(self.spec, &allowed, &snapshot)?;

        self.usable = snapshot
            .gpus
            .iter()
            .filter(|gpu| gpu.fault.is_none() && allowed.contains(&gpu.uuid))
            .map(|gpu| gpu.uuid.clone())
            .collect();
        let before = self.entry.waiter.ticket;
        self.entry.ask_for(&snapshot, allowed, parent.map(|parent| parent.id), self.gathered.is_some());
        if self.entry.waiter.ticket != before {
            ledger.regroup(&mut entries, &self.entry.waiter, Reach::UpToUs)?;
        }
        let owners = owners::find(&snapshot, &entries.claims);
        let mut look = Look { ledger, entries, snapshot, taken, owners, bars, verdicts: Vec::new() };
        self.judge(&mut look);
        Ok(Ok(look))
    }

    /// Waits for the driver, and says so when it is slow. We give no sign of life meanwhile, so
    /// the queue moves on without us.
    fn hear_out<T>(&self, mut listen: impl FnMut(Moment) -> Result<Answer<T>>) -> Result<Answer<T>> {
        let patience = self.patience();
        loop {
            match listen(patience.min(Moment::after(SLOW_DRIVER)))? {
                Answer::Late if !patience.has_passed() => self.tell(&Delay::DriverSilent),
                answer => return Ok(answer),
            }
        }
    }

    pub(super) fn judge(&mut self, look: &mut Look) {
        let (span, now) = (self.spec.options.stable_for, look.taken);
        let is_settled =
            |gpu: &Uuid| span.is_zero() || self.streaks.0.get(gpu).is_some_and(|&since| now >= since + span);
        let input = PolicyInput { now: Moment::now(), ..look.input() };
        look.verdicts = policy::plan(&input, Some((self.entry.id(), &is_settled)));
        let qualifying =
            self.own_verdict(look).map(|verdict| look.uuids(verdict.qualifying.iter().copied())).unwrap_or_default();
        self.streaks.0 =
            qualifying.iter().map(|gpu| (gpu.clone(), self.streaks.0.get(gpu).copied().unwrap_or(now))).collect();
    }

    /// `None` where one who asks for the same waits ahead of us.
    pub(super) fn own_verdict<'l>(&self, look: &'l Look) -> Option<&'l Verdict> {
        look.verdicts.iter().find(|verdict| verdict.waiter == self.entry.id())
    }

    pub(super) fn own_decision<'l>(&self, look: &'l Look) -> Option<&'l Decision> {
        self.own_verdict(look).map(|verdict| &verdict.decision)
    }
}
