//! A keeper that holds: takes memory on order, then guards it until the job or the reservation ends.

use std::path::Path;
use std::sync::mpsc;

use itertools::Itertools;

use super::awaited_job::AwaitedJob;
use super::cuda::Cuda;
use super::follow::Follower;
use super::held_gpu::HeldGpu;
use super::held_memory::HeldMemory;
use super::protocol::{HoldPurpose, HoldTarget, KeeperReply, KeeperRequest};
use super::reservation::Reservation;
use crate::error::Error;
use crate::gpu::nvidia::nvml::Driver;
use crate::gpu::visible::MASK;
use crate::grant::{Id, Uuid};
use crate::ledger::Ledger;
use crate::sys::channel::{Channel, Reply};
use crate::sys::helper;
use crate::sys::process::Identity;
use crate::sys::startup::set_variable;
use crate::timing::KEEPER_SILENCE;
use crate::units::{Mib, Moment};

struct Keeper {
    cuda: &'static Cuda,
    driver: &'static Driver,
    devices: Vec<String>,
    ledger: &'static Path,
    claim: Id,
    held: Vec<HeldMemory>,
}

pub fn serve(mut channel: Channel, gpus: &[Uuid], ledger: &Path) {
    helper::report_signals();
    let _ = std::env::set_current_dir("/");
    let mut keeper = match Keeper::open(gpus, ledger) {
        Ok(keeper) => keeper,
        Err(cause) => return channel.send(&KeeperReply::Failed(cause)),
    };
    channel.send(&KeeperReply::Ready(keeper.devices.clone()));
    loop {
        match channel.listen(if keeper.held.is_empty() { Moment::NEVER } else { Moment::after(KEEPER_SILENCE) }) {
            Reply::Got(KeeperRequest::Ping) => {}
            Reply::Got(KeeperRequest::Take { claim, targets }) => {
                channel.send(&keeper.take(claim, &targets).map_or_else(KeeperReply::Failed, KeeperReply::Taken))
            }
            Reply::Got(KeeperRequest::Guard { holder, purpose }) => keeper.guard(holder, purpose, &mut channel),
            Reply::Late | Reply::Gone(_) => return,
        }
    }
}

impl Keeper {
    fn open(gpus: &[Uuid], ledger: &Path) -> Result<Self, String> {
        set_variable(MASK, Some(&gpus.iter().map(|gpu| &gpu.0).join(",")));
        let driver = Driver::open().map_err(|failure| Error::from(failure).message)?;
        let cuda = Cuda::open().map_err(|failure| failure.to_string())?;
        let devices = cuda.devices().map_err(|failure| failure.to_string())?;
        if devices.is_empty() {
            return Err("CUDA sees none of the GPUs".to_owned());
        }
        // Some drivers and virtual GPUs cannot allocate this way. That must show before the wait.
        cuda.check_can_allocate().map_err(|failure| failure.to_string())?;
        let ledger = Box::leak(ledger.into());
        Ok(Self {
            cuda: Box::leak(Box::new(cuda)),
            driver: Box::leak(Box::new(driver)),
            devices,
            ledger,
            claim: Id::default(),
            held: Vec::new(),
        })
    }

    /// Holds `targets` and nothing else. If a rival has taken any of it, holds nothing and returns `false`.
    fn take(&mut self, claim: Id, targets: &[HoldTarget]) -> Result<bool, String> {
        self.claim = claim;
        let locks = Ledger::open(self.ledger).ok().and_then(|ledger| ledger.keeper_locks(claim));
        let mut earlier = std::mem::take(&mut self.held);
        let mut is_complete = locks.is_some();
        for (locks, (share, target)) in locks.iter().cartesian_product(targets.iter().enumerate()) {
            let mut memory = match earlier.iter().position(|memory| memory.unit.uuid == target.gpu) {
                Some(position) => earlier.swap_remove(position),
                None => {
                    let device = self.devices.iter().position(|digits| *digits == target.gpu.digits());
                    let unit = self.driver.units.iter().find(|unit| unit.uuid == target.gpu);
                    let (device, unit) =
                        device.zip(unit).ok_or_else(|| format!("CUDA does not see {}", target.gpu.0))?;
                    HeldMemory::new(self.cuda, device as i32, unit, locks.clone())
                }
            };
            (memory.locks, memory.amount) = (locks.for_share(share), target.amount);
            memory.locks.set_held(memory.held());
            memory.shrink(target.amount);
            while memory.grow(target.amount).map_err(|failure| failure.to_string())? {}
            is_complete &= memory.is_secure();
            self.held.push(memory);
        }
        if !is_complete {
            earlier.append(&mut self.held);
        }
        earlier.iter_mut().for_each(|memory| memory.shrink(Mib::ZERO));
        Ok(is_complete)
    }

    fn guard(&mut self, holder: Identity, purpose: HoldPurpose, channel: &mut Channel) -> ! {
        let (claim, ledger) = (self.claim, self.ledger);
        let uuids = self.held.iter().map(|memory| memory.unit.uuid.clone()).collect();
        let follower = (self.held.first().filter(|_| matches!(purpose, HoldPurpose::Job(_))))
            .map(|memory| Follower::vouch(claim, holder, uuids, memory.locks.clone(), Some(self.driver)));
        let (report, reports) = mpsc::channel::<Result<(), String>>();
        let gpus: Vec<HeldGpu> =
            self.held.drain(..).map(|memory| HeldGpu::new(memory, ledger, self.driver.pids_are_ours)).collect();
        let count = gpus.len();
        for gpu in gpus {
            let report = report.clone();
            std::thread::spawn(move || watch_over(gpu, claim, holder, purpose, ledger, |it| drop(report.send(it))));
        }
        let failure = reports.iter().take(count).find_map(Result::err);
        channel.send(&failure.map_or(KeeperReply::Guarding, KeeperReply::Failed));
        match purpose {
            HoldPurpose::Job(_) => {
                if let (Some(follower), Reply::Got(description)) = (follower, channel.listen(Moment::NEVER)) {
                    follower.run(description);
                }
            }
            HoldPurpose::Reservation { until, .. } => _ = holder.wait_for_exit(until),
        }
        helper::exit()
    }
}

fn watch_over(
    mut gpu: HeldGpu,
    claim: Id,
    holder: Identity,
    purpose: HoldPurpose,
    ledger: &Path,
    ready: impl Fn(Result<(), String>),
) {
    match purpose {
        HoldPurpose::Job(mode) => {
            let job = AwaitedJob::new(claim, Some(holder.pid), mode, gpu.memory.amount, &gpu.last);
            gpu.jobs.push(job);
            gpu.serve(gpu.last.clone());
            ready(Ok(()));
            gpu.guard();
        }
        HoldPurpose::Reservation { keep_warm, .. } => {
            let mut reservation = Reservation::new(gpu, claim, keep_warm);
            let created = reservation.create_context().map_err(|failure| failure.to_string());
            match created.and_then(|()| Ledger::open(ledger).map_err(|error| error.message)) {
                Ok(ledger) => {
                    ready(Ok(()));
                    reservation.run(&ledger)
                }
                Err(cause) => ready(Err(cause)),
            }
        }
    }
}
