//! A detached job's two processes: its keeper, and the child of that which claims the GPUs and becomes the job.

use std::cell::RefCell;
use std::io;
use std::time::Duration;

use itertools::Itertools;

use super::command::Command;
use super::start::Start;
use crate::debug::{self, Logged};
use crate::error::{Error, ErrorKind, Result};
use crate::job::environment::{Environment, lack_of};
use crate::job::guess::{Basis, Guess};
use crate::job::recorder::RecorderSocket;
use crate::job::retry::Retry;
use crate::job::{After, JobRecord, OsText, Store, log};
use crate::keeper::{self, Keeper, Parent};
use crate::ledger::Ledger;
use crate::request::Verbosity;
use crate::scheduler::{self, Answer, Details, Launching, StoredJob};
use crate::settings;
use crate::sys::channel::{Channel, Reply};
use crate::sys::children::ChildExits;
use crate::sys::detach::{self, Forked};
use crate::sys::inherited::Descriptor;
use crate::sys::process::Identity;
use crate::sys::role;
use crate::sys::signals::Signals;
use crate::sys::startup::set_title;
use crate::timing::TICK;
use crate::units::Moment;
use crate::view::reporter::Reporter;
use crate::wait::{ClaimSpec, Claimant, Context, Progress};

/// How long the keeper of the job's last attempt gets to go. Its sockets have the names that ours will have.
const PREDECESSOR: Duration = Duration::from_secs(10);

/// The keeper's whole life.
pub fn keep() -> Result<()> {
    let mut starter = Channel::new(role::link()?.into());
    let Reply::Got(Launching { mut job, ledger, attributes, lacking }) = starter.listen(Moment::NEVER) else {
        return Ok(());
    };
    Ledger::use_path(ledger.as_path().to_owned());
    let socket = match prepare(&mut job) {
        Ok(socket) => socket,
        Err(error) => return answer_with(error, &starter),
    };
    let exits = ChildExits::watch()?;
    nix::sys::prctl::set_child_subreaper(true).logged();
    let environment = Environment { secrets: lacking, attributes, ..Environment::ours() };
    match detach::fork_session()? {
        Forked::Child(parent) => {
            drop((socket, exits));
            become_job(job, &environment, starter, Keeper::parent(parent))
        }
        Forked::Parent(channel) => {
            let starter = RefCell::new(Some(starter));
            let begin = |started: &JobRecord| {
                let may_start = note_start(&job, started);
                starter.take().inspect(|it| {
                    it.send(&if may_start { Answer::Started(Box::new(started.clone())) } else { Answer::Gone })
                });
                may_start
            };
            let requeue = |record, retry, place| queue_again(&job.details, record, retry, place, &environment);
            keeper::serve(channel, Some((Parent { exits, begin: &begin, requeue: &requeue }, socket)));
            if starter.borrow().is_none() {
                scheduler::revive_dead(&Reporter::new(Verbosity::Quiet));
            }
            Ok(())
        }
    }
}

/// A keeper that has gone is for the starter to replace. Anything else ends the job.
fn answer_with(error: Error, starter: &Channel) -> Result<()> {
    if !matches!(error.kind, ErrorKind::KeeperGone | ErrorKind::OutOfProcesses | ErrorKind::Signal(_)) {
        starter.send(&Answer::Failed(error));
    }
    Ok(())
}

/// Takes on the job's descriptors and folder, in which its variables may name relative paths.
fn prepare(job: &mut StoredJob) -> Result<RecorderSocket> {
    let StoredJob { record, details } = job;
    details
        .descriptors
        .iter_mut()
        .try_for_each(Descriptor::install)
        .map_err(|cause| Error::failed(format!("cannot pass a pipe on to the job: {cause}")))?;
    enter_folder(record)?;
    debug::begin().logged();
    settings::read().logged();
    let until = Moment::after(PREDECESSOR);
    record.recorder.take().inspect(|predecessor| _ = predecessor.wait_for_exit(until));
    let socket = RecorderSocket::bind(&Ledger::path(), record.id, until);
    socket.listener().is_some().then_some(socket).ok_or_else(|| Error::new(ErrorKind::KeeperGone, "it has a keeper"))
}

pub fn enter_folder(job: &JobRecord) -> Result<()> {
    let Some(folder) = &job.folder else { return Ok(()) };
    std::env::set_current_dir(folder.as_path())
        .map_err(|cause| Error::failed(format!("cannot enter the job's folder {}: {cause}", folder.escaped())))
}

/// Returns whether the job is ours to start. A state folder that cannot be written does not keep it from that.
fn note_start(StoredJob { record: queued, details }: &StoredJob, started: &JobRecord) -> bool {
    let Some(store) = details.spec.keeps_history.then(|| Store::locate().logged()).flatten() else { return true };
    match store.dequeue(queued, started) {
        Ok(true) => return true,
        Ok(false) if queued.queue.is_some() && store.has_left_queue(queued) => return false,
        Ok(false) => {}
        Err(_) => store.withdraw(queued),
    }
    store.begin(started).logged();
    true
}

/// A retry's timeout begins anew.
fn queue_again(
    last: &Details,
    record: JobRecord,
    retry: Retry,
    place: Moment,
    environment: &Environment,
) -> Result<()> {
    let mut claim = ClaimSpec { arrived: Moment::now(), ..last.claim.clone() };
    claim.options.own.first = false;
    claim.options.timeout.take_if(|timeout| timeout.is_zero());
    let mut guess = last.bid.guess.clone();
    if let Retry::WithMore(size) = retry {
        claim.options.request.up_to = None;
        guess = Some(Guess {
            fallback: None,
            basis: Basis::Retry(size),
            host: guess.map(|it| it.host).unwrap_or_default(),
        });
    }
    let mut bid = last.bid.clone();
    bid.name_awaited(&[]);
    bid.is_accepted = true;
    bid = bid.anew(&claim, guess);
    if matches!(retry, Retry::WithMore(_)) {
        bid.keep_place(place);
    }
    scheduler::submit(
        &mut [StoredJob { record, details: Details { claim, bid, ..last.clone() } }],
        environment,
        &After::default(),
        &|| Ok(()),
    )
}

fn become_job(job: StoredJob, environment: &Environment, mut starter: Channel, parent: Keeper) -> Result<()> {
    let StoredJob { record, details: Details { spec, mut claim, bid, descriptors } } = job;
    set_title(c"gpurun");
    detach::reset_signals();
    environment.attributes.adopt();
    claim.holder = Some(Identity::of(std::process::id()));
    let (signals, reporter) = (Signals::block()?, Reporter::new(claim.options.verbosity));
    let has_pipe = descriptors.iter().any(|descriptor| descriptor.number == libc::STDOUT_FILENO);
    // Either may have been deleted and made anew since we got ready.
    let before_turn = || {
        enter_folder(&record)?;
        let opened = if has_pipe {
            detach::send_output_to(io::stdout())
        } else {
            log::reopen(&record).and_then(detach::send_output_to)
        };
        opened.map_err(|cause| {
            let kind =
                if cause.kind() == io::ErrorKind::StorageFull { ErrorKind::KeeperGone } else { ErrorKind::Failed };
            Error::new(
                kind,
                format!("cannot write the log {}: {cause}", record.log.iter().map(OsText::escaped).join("")),
            )
        })
    };
    let progress = Progress::new(&claim, &signals, &reporter);
    let mut claimant = Claimant::new(Context::new(&progress), bid, None, Some(parent));
    let begin = || loop {
        match scheduler::obey(&mut claimant, &mut starter, Moment::after(TICK), &before_turn)? {
            Reply::Got(Some(granted)) => {
                lack_of(&environment.secrets).inspect(|lack| reporter.warn(lack));
                let start = Start {
                    spec: &spec,
                    claim: &claim,
                    job: &record,
                    hint: None,
                    signals: &signals,
                    reporter: &reporter,
                };
                return start.prepare(granted).map(Some);
            }
            Reply::Gone(_) => return Ok(None),
            Reply::Got(None) | Reply::Late => {}
        }
    };
    // It lives until the exec, and is given back if that fails.
    let _claim = match { begin }() {
        Ok(Some(granted)) => granted,
        outcome => return outcome.map(drop).or_else(|error| answer_with(error, &starter)),
    };
    drop(claimant);
    drop(signals);
    Err(Command::new(&record.words()).exec())
}
