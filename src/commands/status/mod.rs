//! `gpurun status`: one look at everything, or one a second.

mod own_jobs;

use std::time::Duration;

use crate::error::Result;
use crate::gpu::reader::Reader;
use crate::ledger::{Ledger, Waiter};
use crate::owners;
use crate::policy::PolicyInput;
use crate::policy::card::Card;
use crate::request::JobName;
use crate::sys::signals::Signals;
use crate::sys::startup::variable;
use crate::units::Moment;
use crate::view::names::Names;
use crate::view::overview::Overview;
use crate::view::table::{self, Canvas};
use crate::view::{self, json};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StatusForm {
    Table,
    Json,
    /// Each GPU's available MiB.
    Free,
}

pub struct Status {
    pub form: StatusForm,
    pub watch: bool,
    pub job: Option<JobName>,
    pub mine: bool,
    pub history: bool,
}

pub fn run(status: &Status) -> Result<()> {
    let mut reader = Reader::start()?;
    loop {
        let next = Moment::after(Duration::from_secs(1));
        let size = view::terminal(std::io::stdout());
        // Signals act as usual while we print, which a pager may hold up for as long as it likes.
        let page = render(status, size, &mut reader, &Signals::handle()?)?;
        match size.filter(|_| status.watch && status.form != StatusForm::Json) {
            // Drawn over the last page, so that nothing flickers and no terminal state needs restoring.
            Some((_, rows)) => {
                let lines: String =
                    page.lines().take(rows.saturating_sub(1)).map(|line| format!("\x1b[K{line}\n")).collect();
                view::print(&format!("\x1b[H{lines}\x1b[J"))?;
            }
            None if status.watch && status.form != StatusForm::Json => view::print(&format!("{page}\n"))?,
            None => view::print(&page)?,
        }
        if !status.watch {
            return Ok(());
        }
        Signals::handle()?.sleep(&[], next)?;
    }
}

fn render(status: &Status, size: Option<(usize, usize)>, reader: &mut Reader, signals: &Signals) -> Result<String> {
    let snapshot = reader.read(signals)?;
    let ledger = Ledger::open(&Ledger::path())?;
    let entries = ledger.entries()?;
    let waiters: Vec<Waiter> =
        entries.tickets.iter().filter_map(|&ticket| ledger.waiter(ticket).transpose()).collect::<Result<_>>()?;
    let owners = owners::find(&snapshot, &entries.claims);
    let input =
        PolicyInput { snapshot: &snapshot, entries: &entries, records: &ledger, owners: &owners, now: Moment::now() };
    if status.form == StatusForm::Free {
        return Ok(Card::all(&input).iter().map(|card| format!("{}\n", card.available().0)).collect());
    }
    let overview = Overview::new(&input, waiters, &Names::new(signals))?;
    Ok(match (status.form, status.watch) {
        (StatusForm::Json, true) => format!("{}\n", json::render(&overview)),
        (StatusForm::Json, false) => format!("{:#}\n", json::render(&overview)),
        _ => table::render(&overview, Canvas { size, has_colour: size.is_some() && variable("NO_COLOR").is_none() }),
    })
}
