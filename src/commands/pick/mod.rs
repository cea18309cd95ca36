//! `gpurun pick`: a claim for a notebook or script that cannot be wrapped.

mod exports;

use std::time::Duration;

use itertools::Itertools;

use self::exports::Exports;
use super::environment::Variables;
use crate::error::Result;
use crate::gpu::slurm;
use crate::gpu::visible::MASK;
use crate::ledger::Ledger;
use crate::ledger::format::ClaimKind;
use crate::request::{Ids, WaitOptions};
use crate::sys::helper::{self, Helper};
use crate::sys::process::{self, Identity};
use crate::sys::signals::Signals;
use crate::units::Moment;
use crate::view;
use crate::view::reporter::Reporter;
use crate::wait::{self, ClaimSpec, Granted};

/// How long a helper may outlast a claim that was replaced or given back.
const RECHECK: Duration = Duration::from_secs(1);

pub struct Pick {
    pub options: WaitOptions,
    pub span: Duration,
    pub pid: Option<u32>,
    pub ids: Ids,
    pub export: bool,
}

impl Pick {
    pub fn run(mut self) -> Result<()> {
        let holder = self.pid.map(Identity::of);
        let signals = Signals::handle()?;
        slurm::fit_to_shards(&mut self.options, &signals)?;
        let reporter = Reporter::new(self.options.verbosity);
        let program = self.pid.and_then(process::name).unwrap_or_else(|| "pick".to_owned());
        let span = holder.is_none().then_some(self.span);
        let spec =
            ClaimSpec { holder, span, ids: self.ids, ..ClaimSpec::new(&self.options, ClaimKind::Pick, &program) };
        let exports = Exports::unwind(&spec);
        let mut granted = wait::until_granted(&spec, None, &signals, &reporter)?;
        if let Some(holder) = holder {
            wait::patiently(&signals, &reporter, || vouch_for(holder, &granted, &signals))?;
        }

        let mut variables =
            wait::patiently(&signals, &reporter, || Variables::for_grant(&granted, self.ids, self.export, &signals))?;
        if self.export {
            exports.record(&granted, &mut variables);
        }
        if self.ids == Ids::Index && !self.export && !granted.snapshot.is_one_model() {
            reporter.warn("on mixed cards these indices are right only with CUDA_DEVICE_ORDER=PCI_BUS_ID");
        }
        reporter.say(&granted.describe("picked"));
        view::print(&match self.export {
            true => variables
                .0
                .iter()
                .map(|(name, value)| format!("export {name}='{}'\n", value.replace('\'', r"'\''")))
                .join(""),
            false => format!("{}\n", variables.get(MASK).unwrap_or_default()),
        })?;
        granted.claim.persist();
        Ok(())
    }
}

/// Leaves a helper to keep the claim locked for the holder, which other PID namespaces cannot see.
fn vouch_for(holder: Identity, granted: &Granted, signals: &Signals) -> Result<()> {
    let (path, filing) = (Ledger::path(), granted.claim.filing());
    let mut helper = Helper::start_orphan(c"gpurun-pick", |channel| {
        helper::report_signals();
        let _ = std::env::set_current_dir("/");
        let lock = Ledger::open(&path).ok().and_then(|ledger| ledger.keeper_locks(granted.id));
        lock.iter().for_each(|lock| lock.vouch());
        channel.send(&());
        while holder.is_alive() && filing.is_current() {
            holder.wait_for_exit(Moment::after(RECHECK));
        }
    })?;
    helper.let_go();
    helper.channel.receive::<()>(signals, Moment::after(Duration::from_secs(5))).map(drop)
}
