//! The keeper's side of the guard: it decides what a job's processes may take, and holds the rest.

mod floor;
mod gpu;
mod growth;
mod in_force;
mod neighbours;
mod processes;
mod server;
mod unreached;

use std::path::Path;

use self::floor::Floor;
use self::gpu::{GuardedGpu, HeldForJob};
use self::in_force::InForce;
use super::held_gpu::HeldGpu;
use super::protocol::GuardOrder;
use crate::gpu::nvidia::nvml::Driver;
use crate::gpu::{Gpu, Snapshot};
use crate::guard::socket::GuardSocket;
use crate::guard::{self, file, loader};
use crate::keeper::awaited_job::GpuReading;
use crate::ledger::keeper_locks::KeeperLocks;
use crate::request::HoldMode;

/// A guard that is listened for, but not answered yet.
pub struct Guard {
    order: GuardOrder,
    /// One for each of the order's shares.
    sockets: Vec<GuardSocket>,
    pub library: String,
}

impl Guard {
    pub fn open(order: GuardOrder) -> Result<Self, String> {
        let sockets = order.shares.iter().map(|share| GuardSocket::bind(order.claim, &share.uuid));
        let sockets =
            sockets.collect::<Result<_, _>>().map_err(|cause| format!("cannot listen for it: {}", cause.desc()))?;
        Ok(Self { order, sockets, library: file::provide()? })
    }

    /// Serves each GPU in a thread. `held` is empty, or has one for each share. Returns once floors are laid.
    pub fn start(self, driver: &Driver, ledger: &'static Path, locks: KeeperLocks, held: Vec<HeldGpu>) {
        let (order, mut held) = (&*Box::leak(Box::new(self.order)), held.into_iter());
        let in_force = &*Box::leak(Box::new(InForce::new(locks, order)));
        let (ready, all_ready) = std::sync::mpsc::channel::<()>();
        for (position, (share, socket)) in order.shares.iter().zip(self.sockets).enumerate() {
            let holding = match held.next() {
                Some(gpu) if order.hold == Some(HoldMode::UntilExit) => {
                    HeldForJob::Floor(Floor::new(gpu.memory, share.mib))
                }
                Some(gpu) => HeldForJob::UntilArrival(Box::new(gpu)),
                None => HeldForJob::Nothing,
            };
            let Some(unit) = driver.unit(&share.uuid) else { continue };
            let before = GpuReading::of(unit, driver.pids_are_ours, holding.held());
            let ready = ready.clone();
            std::thread::spawn(move || {
                let mut gpu = GuardedGpu::new(order, position, &before, ledger, holding, in_force);
                while gpu.review(gpu.probe().read(), false).is_zero() {}
                drop(ready);
                server::serve(gpu, socket)
            });
        }
        drop(ready);
        let _ = all_ready.recv();
    }
}

/// Why the guard cannot work on these GPUs, if it cannot.
pub fn guard_obstacle(snapshot: &Snapshot, gpus: &[&Gpu]) -> Option<String> {
    let own = [
        (gpus.iter().any(|gpu| gpu.slice.is_some()), "it cannot tell MIG slices apart"),
        (gpus.iter().any(|gpu| gpu.memory.is_unified), "this GPU has no memory of its own"),
        (loader::is_nested_too_deeply(), "too many guarded jobs enclose this one"),
    ];
    guard::obstacle(snapshot.driver.as_deref())
        .or(own.into_iter().find_map(|(applies, why)| applies.then(|| why.to_owned())))
}
