//! The keeper of a waiter that holds memory, and the GPUs that it has gathered so far.

use super::context::Context;
use super::delay::{Attempt, Delay};
use super::look::Look;
use crate::error::{ErrorKind, Result};
use crate::gpu::reader::Reader;
use crate::grant::{Id, Uuid};
use crate::keeper::{HoldTarget, KeeperHandle, PlainKeeper};
use crate::ledger::format::{ClaimKind, ClaimRecord, Share};
use crate::ledger::{Claim, OwnedRecord};
use crate::policy::Placement;
use crate::request::HoldMode;
use crate::units::Mib;

pub struct Gathered {
    pub claim: OwnedRecord,
    pub gpus: Vec<Share>,
}

pub struct Holding<'a> {
    cx: Context<'a>,
    pub keeper: Option<KeeperHandle>,
    /// For a job that holds nothing. It is started in advance, so that the job does not wait for that.
    pub plain_keeper: Option<PlainKeeper>,
    pub gathered: Option<Gathered>,
    /// CUDA has started once, so a later failure may pass.
    has_worked: bool,
    /// Only a reservation's keeper makes a context, which may need the MPS server.
    joins_mps: bool,
}

impl<'a> Holding<'a> {
    pub fn new(cx: Context<'a>) -> Self {
        Self { cx, keeper: None, plain_keeper: None, gathered: None, has_worked: false, joins_mps: false }
    }

    /// Starts the keeper, if we need one and have none.
    pub fn start_keeper(&mut self, gpus: &[Uuid]) -> Result<()> {
        if self.cx.spec.needs_keeper() && self.keeper.is_none() {
            self.keeper = Some(KeeperHandle::start(gpus, self.cx.ledger_path, self.joins_mps)?);
        }
        Ok(())
    }

    pub fn start_plain_keeper(&mut self) {
        if self.cx.spec.needs_plain_keeper() && self.plain_keeper.is_none() {
            self.plain_keeper = PlainKeeper::start(false);
        }
    }

    /// Gives a job's claim to the keeper that is ready, or else to `reader` if that can become one.
    pub fn assign_plain_keeper(&mut self, claim: Id, record: &ClaimRecord, reader: &mut Option<Reader>) {
        if self.cx.spec.needs_plain_keeper() && record.kind == ClaimKind::Job {
            let ready = self.plain_keeper.take().filter(|keeper| !keeper.has_ended());
            self.plain_keeper = ready.or_else(|| PlainKeeper::from_reader(reader.take()?));
            self.plain_keeper.iter().for_each(|keeper| keeper.assign(claim, record));
        }
    }

    /// Has a keeper ready to hold, if we need one.
    pub fn prepare(&mut self, look: &Look) -> Attempt<()> {
        self.joins_mps = self.cx.spec.kind == ClaimKind::Reservation && look.snapshot.needs_mps;
        self.start_keeper(&look.usable())?;
        let cx = self.cx;
        let on_slow = || cx.progress.report_delay(&Delay::CudaSilent);
        match self.keeper.as_mut().map_or(Ok(()), |keeper| keeper.ready(cx.signals, cx.spec.patience(), &on_slow)) {
            Ok(()) => self.has_worked = true,
            Err(error) if self.has_worked && error.kind == ErrorKind::Failed => {
                self.release();
                return Err(Delay::Passing(error).into());
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// A libcuda that cannot be used must fail now, not after the wait.
    pub fn check_once(&mut self, look: &Look) -> Attempt<()> {
        if self.has_worked { Ok(()) } else { self.prepare(look) }
    }

    /// A keeper gives back what it has gathered when it hears nothing from us.
    pub fn heartbeat(&mut self) {
        let is_unfiled = self.gathered.as_ref().is_some_and(|gathered| !gathered.claim.is_filed());
        if is_unfiled || self.keeper.as_ref().is_some_and(KeeperHandle::has_given_up) {
            self.release();
        }
        if let (Some(keeper), Some(gathered)) = (&self.keeper, &self.gathered) {
            keeper.ping();
            gathered.claim.touch();
        }
    }

    pub fn release(&mut self) {
        (self.gathered, self.keeper, self.plain_keeper) = (None, None, None);
    }

    /// Has the keeper hold `placements`, which are claimed already. `false` if a rival got there first.
    pub fn hold(&mut self, placements: &[Placement], look: &Look) -> Result<bool> {
        if !self.cx.spec.needs_keeper() {
            return Ok(true);
        }
        let target = |placement: &Placement| {
            let gpu = look.snapshot.gpus[placement.gpu].uuid.clone();
            let amount = if placement.whole { placement.available } else { placement.mib };
            let parent = placement.parent.and_then(|parent| look.entries.claim(parent));
            HoldTarget { amount: amount - parent.map_or(Mib::ZERO, |parent| kept_by(parent, &gpu, amount)), gpu }
        };
        let targets: Vec<HoldTarget> = placements.iter().map(target).collect();
        // CUDA shows a process only one MIG slice, so the keeper that waited may have the wrong one.
        self.keeper.take_if(|keeper| !targets.iter().all(|target| keeper.reaches(&target.gpu)));
        self.start_keeper(&look.uuids(placements.iter().map(|placement| placement.gpu)))?;
        let Context { signals, spec, progress, .. } = self.cx;
        let on_slow = || progress.report_delay(&Delay::CudaSilent);
        self.keeper
            .as_mut()
            .map_or(Ok(true), |keeper| keeper.take(look.us.id, targets, signals, spec.patience(), &on_slow))
    }
}

/// How much of `amount` the keeper of the claim that we draw on looks after.
fn kept_by(parent: &Claim, gpu: &Uuid, amount: Mib) -> Mib {
    match parent.share_of(gpu) {
        Some((share, _)) if parent.record.kind == ClaimKind::Reservation && !share.whole => share.mib,
        Some((_, kept)) if kept.held > Mib::ZERO => amount,
        _ if parent.record.kind == ClaimKind::Reservation || parent.record.hold.is_some_and(HoldMode::holds_again) => {
            amount
        }
        _ => Mib::ZERO,
    }
}
