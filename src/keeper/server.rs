//! The keeper process: takes memory on order, then guards it until the job or the reservation ends.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use itertools::Itertools;

use super::awaited_job::Guest;
use super::cuda::Cuda;
use super::held_gpu::Post;
use super::held_memory::Store;
use super::protocol::{Duty, Order, Report, Slot};
use super::reservation::Reservation;
use crate::error::Error;
use crate::gpu::nvidia::nvml::Driver;
use crate::gpu::visible::MASK;
use crate::grant::{Id, Uuid};
use crate::ledger::Ledger;
use crate::sys::helper::{self, Channel, Reply};
use crate::sys::process::Identity;
use crate::sys::startup::set_variable;
use crate::units::{Mib, Moment};

/// A waiter that is silent for this long is suspended, and loses what it has gathered.
const SILENCE: Duration = Duration::from_secs(4);

struct Keeper {
    cuda: &'static Cuda,
    driver: &'static Driver,
    devices: Vec<String>,
    ledger: &'static Path,
    claim: Id,
    stores: Vec<Store>,
}

pub fn serve(mut channel: Channel, gpus: &[Uuid], ledger: &Path) {
    let _ = std::env::set_current_dir("/");
    let mut keeper = match Keeper::open(gpus, ledger) {
        Ok(keeper) => keeper,
        Err(cause) => return channel.send(&Report::Failed(cause)),
    };
    channel.send(&Report::Ready(keeper.devices.clone()));
    loop {
        match channel.listen(if keeper.stores.is_empty() { Moment::NEVER } else { Moment::after(SILENCE) }) {
            Reply::Got(Order::Ping) => {}
            Reply::Got(Order::Take { claim, slots }) => {
                channel.send(&keeper.take(claim, &slots).map_or_else(Report::Failed, Report::Taken))
            }
            Reply::Got(Order::Guard { holder, duty }) => keeper.guard(holder, duty, &channel),
            Reply::Late | Reply::Gone => return,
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
            stores: Vec::new(),
        })
    }

    /// Holds `slots` and nothing else. If a rival has taken any of it, holds nothing and returns `false`.
    fn take(&mut self, claim: Id, slots: &[Slot]) -> Result<bool, String> {
        self.claim = claim;
        let marks = Ledger::open(self.ledger).ok().and_then(|ledger| ledger.marks(claim));
        let mut earlier = std::mem::take(&mut self.stores);
        let mut is_complete = marks.is_some();
        for (marks, (share, slot)) in marks.iter().cartesian_product(slots.iter().enumerate()) {
            let mut store = match earlier.iter().position(|store| store.unit.uuid == slot.gpu) {
                Some(position) => earlier.swap_remove(position),
                None => {
                    let device = self.devices.iter().position(|digits| *digits == slot.gpu.digits());
                    let unit = self.driver.units.iter().find(|unit| unit.uuid == slot.gpu);
                    let (device, unit) = device.zip(unit).ok_or_else(|| format!("CUDA does not see {}", slot.gpu.0))?;
                    Store::new(self.cuda, device as i32, unit, marks.clone())
                }
            };
            (store.marks, store.amount) = (marks.for_share(share), slot.amount);
            store.marks.set_held(store.held());
            store.shrink(slot.amount);
            while store.grow(slot.amount).map_err(|failure| failure.to_string())? {}
            is_complete &= store.is_secure();
            self.stores.push(store);
        }
        if !is_complete {
            earlier.append(&mut self.stores);
        }
        earlier.iter_mut().for_each(|store| store.shrink(Mib::ZERO));
        Ok(is_complete)
    }

    fn guard(&mut self, holder: Identity, duty: Duty, channel: &Channel) -> ! {
        let (claim, ledger) = (self.claim, self.ledger);
        let (report, reports) = mpsc::channel::<Result<(), String>>();
        let posts: Vec<Post> =
            self.stores.drain(..).map(|store| Post::new(store, ledger, self.driver.pids_are_ours)).collect();
        let threads: Vec<_> = posts
            .into_iter()
            .map(|post| {
                let report = report.clone();
                std::thread::spawn(move || {
                    let _exit_on_panic = ExitOnPanic;
                    stand(post, claim, holder, duty, ledger, |outcome| drop(report.send(outcome)));
                })
            })
            .collect();
        let failure = reports.iter().take(threads.len()).find_map(Result::err);
        channel.send(&failure.map_or(Report::Guarding, Report::Failed));
        std::thread::spawn(move || {
            threads.into_iter().for_each(|thread| drop(thread.join()));
            helper::exit()
        });
        holder.outlive(match duty {
            Duty::Job(_) => Moment::NEVER,
            Duty::Reservation { until, .. } => until,
        });
        helper::exit()
    }
}

fn stand(mut post: Post, claim: Id, holder: Identity, duty: Duty, ledger: &Path, ready: impl Fn(Result<(), String>)) {
    match duty {
        Duty::Job(mode) => {
            let guest = Guest::new(claim, Some(holder.pid), mode, post.store.amount, &post.last);
            post.guests.push(guest);
            post.serve(post.last.clone());
            ready(Ok(()));
            post.guard();
        }
        Duty::Reservation { keep_warm, .. } => {
            let mut reservation = Reservation::new(post, claim, keep_warm);
            let worn = reservation.wear_context().map_err(|failure| failure.to_string());
            match worn.and_then(|()| Ledger::open(ledger).map_err(|error| error.message)) {
                Ok(ledger) => {
                    ready(Ok(()));
                    reservation.run(&ledger)
                }
                Err(cause) => ready(Err(cause)),
            }
        }
    }
}

/// A post that has died would hold its memory against the job for ever.
struct ExitOnPanic;

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            helper::exit();
        }
    }
}
