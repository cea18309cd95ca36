//! The keeper's own process, from its start until its job begins: it does what the launch asks, step by step.

use std::path::Path;
use std::result::Result;

use super::driver;
use super::guarded::Guard;
use super::holder::Holder;
use super::job_processes::JobProcesses;
use super::pick;
use super::protocol::{FAREWELL, GuardOrder, HoldPurpose, KeeperReply, KeeperRequest, TITLE};
use super::watch::{Parent, Watch};
use crate::debug::Logged;
use crate::gpu::reader::Successor;
use crate::grant::{Id, Uuid};
use crate::job::recorder::RecorderSocket;
use crate::ledger::Ledger;
use crate::ledger::keeper_locks::KeeperLocks;
use crate::sys::channel::{Channel, Reply, encode};
use crate::sys::helper;
use crate::sys::process::Identity;
use crate::sys::startup::set_title;
use crate::timing::KEEPER_SILENCE;
use crate::units::Moment;

/// For `Reader::start_for`.
pub const AFTER_READER: Successor = Successor {
    prepare: rehearse,
    take_over: |channel, driver| {
        set_title(TITLE);
        driver::adopt(driver);
        obey(channel, None)
    },
};

/// `parent` is for the keeper of a detached job, which has started it.
pub fn serve(channel: Channel, parent: Option<(Parent<'_>, RecorderSocket)>) {
    rehearse();
    helper::report_signals();
    obey(channel, parent)
}

fn obey(mut channel: Channel, parent: Option<(Parent<'_>, RecorderSocket)>) {
    let ledger: &'static Path = Box::leak(Ledger::path().into());
    std::env::set_current_dir("/").logged();
    let (mut holder, mut guard, mut watch): (Option<Holder>, Option<Guard>, Option<Watch>) = (None, None, None);
    let (parent, mut socket) = parent.unzip();
    loop {
        let is_gathering = watch.is_none() && holder.as_ref().is_some_and(|it| !it.held.is_empty());
        let Reply::Got(request) =
            channel.listen(if is_gathering { Moment::after(KEEPER_SILENCE) } else { Moment::NEVER })
        else {
            return;
        };
        let reply = match (request, &mut holder, &watch) {
            (KeeperRequest::Ping, ..) => continue,
            (KeeperRequest::OpenDriver, ..) => {
                driver::needed().logged();
                continue;
            }
            (KeeperRequest::OpenCuda { gpus, joins_mps }, ..) => match Holder::open(&gpus, joins_mps, ledger) {
                Ok(opened) => KeeperReply::Ready(holder.insert(opened).devices.clone()),
                Err(cause) => return channel.send(&KeeperReply::Failed(cause)),
            },
            (KeeperRequest::Take { claim, targets }, Some(holder), _) => {
                holder.take(claim, &targets).map_or_else(KeeperReply::Failed, KeeperReply::Taken)
            }
            (KeeperRequest::Assign { claim, command, gpus }, holder, _) => {
                // Closing any descriptor of the claim's file would drop the locks of what is held.
                let held = holder.as_ref().and_then(|it| Some(it.held.first()?.locks.clone()));
                let Some(locks) = held.or_else(|| Ledger::open(ledger).logged()?.keeper_locks(claim)) else { return };
                // Before the command can end, so that whoever then asks for its record knows to wait for it.
                socket.get_or_insert_with(|| RecorderSocket::bind(ledger, claim, Moment(0)));
                watch = Some(Watch::vouch(claim, command, gpus, locks));
                KeeperReply::Vouching
            }
            (KeeperRequest::OpenGuard(order), Some(_), _) => {
                KeeperReply::GuardOpened(Guard::open(order).map(|opened| guard.insert(opened).library.clone()))
            }
            (KeeperRequest::OpenGuard(order), None, Some(watch)) => {
                KeeperReply::GuardOpened(start_guard(order, ledger, watch.locks.clone()))
            }
            (KeeperRequest::Keep { holder: command, purpose: HoldPurpose::Job(mode) }, Some(holder), _) => {
                holder.hold_for_job(command, mode, guard.take());
                KeeperReply::Keeping
            }
            (KeeperRequest::Keep { purpose: HoldPurpose::Reservation { until, keep_warm }, .. }, Some(holder), _) => {
                let locks = holder.held.first().map(|memory| memory.locks.clone());
                channel.send(&holder.reserve(keep_warm).map_or_else(KeeperReply::Failed, |()| KeeperReply::Keeping));
                channel.listen::<KeeperRequest>(until);
                // The disk may hang, and the memory must go back.
                let give_up = || {
                    std::thread::sleep(FAREWELL);
                    helper::exit()
                };
                std::thread::Builder::new().spawn(give_up).logged();
                return locks.iter().for_each(KeeperLocks::finish_usage);
            }
            (KeeperRequest::Begin(description), holder, _) => {
                let holds_memory = holder.is_some();
                let Some((watch, socket)) = watch.zip(socket) else { return };
                return watch.run(*description, holds_memory, socket, parent, &channel);
            }
            (KeeperRequest::Vouch { claim, record }, ..) => return pick::keep(claim, *record, ledger, &channel),
            _ => return,
        };
        channel.send(&reply);
    }
}

/// Returns the path of the library.
fn start_guard(order: GuardOrder, ledger: &'static Path, locks: KeeperLocks) -> Result<String, String> {
    let driver = driver::needed()?;
    let guard = Guard::open(order)?;
    let library = guard.library.clone();
    guard.start(&driver, ledger, locks, Vec::new());
    Ok(library)
}

/// A new process faults all its code in anew. This does that before a job is waiting for it.
fn rehearse() {
    let (claim, command) = (Id::default(), Identity::of(std::process::id()));
    let request = KeeperRequest::Assign { claim, command, gpus: vec![Uuid::unknown(0)] };
    serde_json::from_slice::<KeeperRequest>(&encode(&request)).logged();
    Ledger::existing().map(|ledger| ledger.keeper_locks(claim));
    JobProcesses::new(claim, command).find_one();
}
