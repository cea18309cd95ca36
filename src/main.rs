//! Waits for a free NVIDIA GPU, then becomes the user's command.
// The entry point is `sys::startup::main`, which says why.
#![cfg_attr(not(test), no_main)]

mod cli;
mod doctor;
mod error;
mod gpu;
mod hold;
mod launch;
mod ledger;
mod owners;
mod pick;
mod policy;
mod request;
mod reserve;
mod status;
mod sys;
mod units;
mod view;
mod wait;

use cli::Action;
use error::{Kind, Result};

fn run() -> i32 {
    // By now everything that was claimed, held or queued has been given back.
    dispatch().unwrap_or_else(|error| {
        match error.kind {
            Kind::Signal(signal) => sys::signals::die_by(signal),
            _ => view::voice::report(&error),
        }
        error.status()
    })
}

fn dispatch() -> Result<i32> {
    match cli::parse(std::env::args_os().collect())? {
        Action::Launch(launch) => match launch.run()? {},
        Action::Reserve(reserve) => reserve.run()?,
        Action::Pick(pick) => pick.run()?,
        Action::Status(flags) => status::run(&flags)?,
        Action::Doctor => return doctor::run(),
        Action::Completions(shell) => view::print(&cli::completions::script(shell))?,
        Action::Print(help) => drop(help.print()),
    }
    Ok(0)
}
