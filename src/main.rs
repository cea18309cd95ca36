//! Waits for a free NVIDIA GPU, then becomes the user's command.
#![cfg_attr(not(test), no_main)]

mod cli;
mod commands;
mod debug;
mod error;
mod gpu;
mod grant;
mod guard;
mod host;
mod job;
mod keeper;
mod ledger;
mod lending;
mod mps;
mod owners;
mod policy;
mod request;
mod resources;
mod scheduler;
mod settings;
mod sys;
mod text;
mod timing;
mod units;
mod values;
mod view;
mod wait;

use std::ffi::{OsString, c_char, c_int};

use cli::Action;
use commands::{doctor, jobs, status};
use debug::Logged;
use error::{Error, ErrorKind, Result};
use gpu::reader::Reader;

/// The C entry point. Rust's own would ignore SIGPIPE and reopen closed standard streams before
/// any code here could see how they were, and the job would inherit both changes.
#[allow(unsafe_code)]
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main(argc: c_int, argv: *const *mut c_char) -> c_int {
    // SAFETY: these are the arguments of C's `main`.
    unsafe { sys::startup::begin(argc, argv) };
    // A panic must not cross into C, and must not look like the command's own status.
    std::panic::catch_unwind(run).unwrap_or_else(|_| fail(125))
}

fn run() -> i32 {
    // By now everything that was claimed, held or queued has been given back.
    dispatch().unwrap_or_else(|error| {
        if let ErrorKind::Signal(signal) = error.kind {
            fail(error.status());
            sys::signals::die_by(signal);
            return error.status();
        }
        view::reporter::report(&error);
        fail(error.status())
    })
}

/// Passes `status` on to an `eval` of our output, which would succeed if there were none.
fn fail(status: i32) -> i32 {
    if cli::is_for_eval(&std::env::args_os().collect::<Vec<_>>()) {
        // In a subshell, since a bare `exit` would close an interactive shell.
        let _ = view::print(&format!("(exit {status})\n"));
    }
    status
}

fn dispatch() -> Result<i32> {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if let Some(outcome) = take_role(&arguments) {
        return outcome.map(|()| 0);
    }
    debug::begin().map_err(|cause| {
        Error::failed(format!("cannot write to the file in {}: {cause}", debug::VARIABLE)).hint("correct or unset it")
    })?;
    // NVML's start is most of a launch, so everything else is done meanwhile. A failure shows again later.
    let reader =
        cli::looks_like_launch(&arguments).then(|| Reader::start_for(Some(keeper::AFTER_READER)).logged()).flatten();
    let action = cli::parse(arguments)?;
    let reader = reader.filter(|_| matches!(action, Action::Launch(_)));
    match action {
        Action::Launch(launch) => launch.run(reader)?,
        Action::Rerun(rerun) => return rerun.run(),
        Action::Pause(jobs, pauses, verbosity) => jobs::pause::run(&jobs, pauses, verbosity)?,
        Action::Follow(follow) => return follow.run(),
        Action::Cancel(jobs, verbosity) => jobs::cancel::run(&jobs, verbosity)?,
        Action::Hold(hold) => hold.run()?,
        Action::Pick(pick) => pick.run()?,
        Action::Status(options) => status::run(&options)?,
        Action::Doctor => return doctor::run(cli::check_defaults()),
        Action::Completions(shell) => view::print(&cli::completions::script(shell))?,
        Action::JobNames => view::print(&jobs::names()?)?,
        Action::Print(help) => drop(help.print()),
    }
    Ok(0)
}

/// `None` unless another gpurun has started this process for a task.
fn take_role(arguments: &[OsString]) -> Option<Result<()>> {
    if let Some(task) = sys::role::take(scheduler::TITLE, arguments) {
        debug::begin().ok();
        return Some(scheduler::serve(task));
    }
    match sys::role::take(sys::helper::TITLE, arguments) {
        Some(gpu::reader::TASK) => return Some(gpu::reader::serve_anew()),
        Some(mps::TASK) => return Some(mps::serve()),
        Some(task) => return task.strip_prefix(keeper::pausing::protocol::TASK).map(commands::pauser::serve),
        None => {}
    }
    match sys::role::take(keeper::TITLE, arguments)? {
        scheduler::DETACHED => Some(commands::launch::detached::keep()),
        keeper::RECORD => Some(keeper::record_for_another()),
        _ => None,
    }
}
