//! A keeper's part that holds: takes memory on order, then keeps it for a job or a reservation.

use std::path::Path;
use std::result::Result;
use std::sync::mpsc;

use itertools::Itertools;

use super::awaited_job::AwaitedJob;
use super::cuda::Cuda;
use super::driver;
use super::guarded::Guard;
use super::held_gpu::HeldGpu;
use super::held_memory::{ChunkSizes, HeldMemory};
use super::protocol::HoldTarget;
use super::reservation::Reservation;
use crate::debug::Logged;
use crate::gpu::nvidia::mps;
use crate::gpu::nvidia::nvml::Driver;
use crate::gpu::visible::MASK;
use crate::grant::{Id, Uuid};
use crate::guard::loader;
use crate::ledger::Ledger;
use crate::ledger::format::ClaimKind;
use crate::request::HoldMode;
use crate::sys::process::Identity;
use crate::sys::startup::set_variable;
use crate::units::Mib;

pub struct Holder {
    cuda: &'static Cuda,
    driver: &'static Driver,
    pub devices: Vec<String>,
    ledger: &'static Path,
    claim: Id,
    pub held: Vec<HeldMemory>,
}

impl Holder {
    pub fn open(gpus: &[Uuid], joins_mps: bool, ledger: &'static Path) -> Result<Self, String> {
        if !joins_mps {
            mps::bypass();
        }
        set_variable(MASK, Some(&gpus.iter().map(|gpu| &gpu.0).join(",")));
        // What we hold is not for the guard of a job around us to count.
        set_variable(loader::KEEPERS, None);
        let driver = driver::for_good()?;
        let cuda = Cuda::open().map_err(|failure| failure.to_string())?;
        let devices = cuda.devices().map_err(|failure| failure.to_string())?;
        if devices.is_empty() {
            return Err("CUDA sees none of the GPUs".to_owned());
        }
        // Some drivers and virtual GPUs cannot allocate this way. That must show before the wait.
        cuda.check_can_allocate().map_err(|failure| failure.to_string())?;

        Ok(Self { cuda: Box::leak(Box::new(cuda)), driver, devices, ledger, claim: Id::default(), held: Vec::new() })
    }

    /// Holds `targets` and nothing else. If a rival has taken any of it, holds nothing and returns `false`.
    pub fn take(&mut self, claim: Id, targets: &[HoldTarget]) -> Result<bool, String> {
        self.claim = claim;
        let ledger = Ledger::open(self.ledger).logged();
        let locks = ledger.as_ref().and_then(|ledger| ledger.keeper_locks(claim));
        let claims = ledger.and_then(|ledger| ledger.claims().ok()).unwrap_or_default();
        let sizes = match claims.iter().find(|it| it.id == claim).map(|it| (it.record.kind, it.record.hold)) {
            Some((ClaimKind::Job, Some(HoldMode::UntilExit))) => ChunkSizes::Graded,
            Some((ClaimKind::Job, _)) => ChunkSizes::Bulk,
            _ => ChunkSizes::Even,
        };
        let mut earlier = std::mem::take(&mut self.held);
        let mut is_complete = locks.is_some();
        for (locks, (share, target)) in locks.iter().cartesian_product(targets.iter().enumerate()) {
            let mut memory = match earlier.iter().position(|memory| memory.unit.uuid == target.gpu) {
                Some(position) => earlier.swap_remove(position),
                None => {
                    let device = self.devices.iter().position(|digits| *digits == target.gpu.digits());
                    let unit = self.driver.unit(&target.gpu);
                    let (device, unit) =
                        device.zip(unit).ok_or_else(|| format!("CUDA does not see {}", target.gpu.0))?;
                    HeldMemory::new(self.cuda, device as i32, unit, locks.clone())
                }
            };
            (memory.locks, memory.amount) = (locks.for_share(share), target.amount);
            memory.locks.set_held(memory.held());
            memory.shrink(target.amount);
            while memory.grow(sizes, target.amount).map_err(|failure| failure.to_string())? {}
            is_complete &= memory.is_secure();
            self.held.push(memory);
        }
        if !is_complete {
            earlier.append(&mut self.held);
        }
        earlier.iter_mut().for_each(|memory| memory.shrink(Mib::ZERO));
        Ok(is_complete)
    }

    fn gpus(&mut self) -> Vec<HeldGpu> {
        self.held.drain(..).map(|memory| HeldGpu::new(memory, self.ledger, self.driver.pids_are_ours)).collect()
    }

    /// Leaves threads to hand the memory over to the job of `command`.
    pub fn hold_for_job(&mut self, command: Identity, mode: HoldMode, guard: Option<Guard>) {
        let mut gpus = self.gpus();
        let Some(locks) = gpus.first().map(|gpu| gpu.memory.locks.clone()) else { return };
        std::thread::scope(|scope| {
            for gpu in gpus.iter_mut().filter(|_| mode != HoldMode::UntilExit) {
                gpu.jobs.push(AwaitedJob::new(self.claim, Some(command.pid), mode, gpu.memory.amount, &gpu.last));
                scope.spawn(|| gpu.serve(gpu.last.clone()));
            }
        });
        match guard {
            Some(guard) => guard.start(self.driver, self.ledger, locks, gpus),
            None => gpus.into_iter().for_each(|gpu| drop(std::thread::spawn(|| gpu.watch()))),
        }
    }

    /// Returns once every GPU has its context.
    pub fn reserve(&mut self, keep_warm: bool) -> Result<(), String> {
        let gpus = self.gpus();
        let (ledger, count) = (Ledger::open(self.ledger).map_err(|error| error.message)?, gpus.len());
        let (report, reports) = mpsc::channel();
        for gpu in gpus {
            let (report, ledger, claim) = (report.clone(), ledger.clone(), self.claim);
            std::thread::spawn(move || {
                let mut reservation = Reservation::new(gpu, claim, keep_warm);
                let created = reservation.create_context().map_err(|failure| failure.to_string());
                if report.send(created.clone()).is_ok() && created.is_ok() {
                    reservation.run(&ledger)
                }
            });
        }
        reports.iter().take(count).collect()
    }
}
