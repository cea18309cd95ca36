//! A launch: check the command, wait, then become it.

mod command;
mod limit;

use std::convert::Infallible;
use std::ffi::OsString;

use self::command::Command;
use super::environment::Variables;
use crate::error::{Kind, Result};
use crate::keeper::Duty;
use crate::ledger::format;
use crate::request::{Ask, HoldMode, Ids};
use crate::sys::signals::Signals;
use crate::view::reporter::Voice;
use crate::wait::{self, Granted, Wish};

pub struct Launch {
    pub ask: Ask,
    pub hold: Option<HoldMode>,
    pub limit: bool,
    pub ids: Ids,
    pub fallback_cpu: bool,
    pub command: Vec<OsString>,
}

impl Launch {
    pub fn run(self) -> Result<Infallible> {
        let command = Command::check(&self.command)?;
        let signals = Signals::catch()?;
        let voice = Voice::new(self.ask.verbosity);
        if command.name() == "srun" {
            voice.warn("srun overwrites CUDA_VISIBLE_DEVICES, so its tasks may not get the GPU chosen here; write `srun gpurun …`");
        }
        let wish = Wish { hold: self.hold, ids: self.ids, ..Wish::new(&self.ask, format::Kind::Job, &command.name()) };
        // Lives until the exec, and is given back if that fails.
        let _claim = match wait::until_granted(&wish, &signals, &voice) {
            Ok(granted) => Some(self.prepare(granted, &signals, &voice)?),
            Err(error) if self.fallback_cpu && matches!(error.kind, Kind::NoGpu | Kind::GaveUp) => {
                voice.insist(&format!("running without a GPU: {}", error.message));
                Variables::without_gpu().export();
                None
            }
            Err(error) => return Err(error),
        };
        signals.check()?;
        drop(signals);
        Err(command.exec())
    }

    fn prepare(&self, mut granted: Granted, signals: &Signals, voice: &Voice) -> Result<Granted> {
        let mut variables = Variables::for_grant(&granted, self.ids, true, signals)?;
        if self.limit {
            limit::add(&mut variables, voice);
        }
        if let (Some(mut keeper), Some(mode)) = (granted.keeper.take(), self.hold) {
            if granted.gpus().iter().any(|gpu| gpu.processes.is_none()) && mode != HoldMode::UntilExec {
                voice.warn("this driver does not list processes, so the hold ends as the command starts");
            }
            if !keeper.guard(Duty::Job(mode), signals)? {
                voice.warn("the keeper has ended, so the command starts without a hold");
            }
            keeper.let_go();
        }
        voice.say(&granted.describe("using"));
        variables.export();
        granted.claim.bequeath();
        Ok(granted)
    }
}
