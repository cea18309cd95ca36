//! `gpurun status`: one look at everything, or one a second.

mod keyboard;
mod own_jobs;
mod redraw;

use std::time::Duration;

use self::keyboard::Next;
use super::jobs::is_meant;
use crate::error::{Error, Result};
use crate::gpu::reader::Reader;
use crate::ledger::{Ledger, Waiter};
use crate::policy::PolicyInput;
use crate::policy::card::Card;
use crate::request::JobName;
use crate::sys::signals::Signals;
use crate::sys::startup::variable;
use crate::sys::user::our_uid;
use crate::text::escape;
use crate::units::Moment;
use crate::view::names::Names;
use crate::view::overview::Overview;
use crate::view::table::{Canvas, Subject, Table};
use crate::view::{self, json};
use crate::{owners, settings, wait};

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
    // The history is often read where there is no GPU, such as on a login node.
    let needs_driver = !(status.history && status.form == StatusForm::Table);
    let mut reader = needs_driver.then(Reader::start).transpose()?;
    let mut is_first = true;
    loop {
        let next = Moment::after(Duration::from_secs(1));
        let size = view::terminal(std::io::stdout());
        let canvas = Canvas { size, has_colour: size.is_some() && variable("NO_COLOR").is_none() };
        let page = match &mut reader {
            Some(reader) => Page { status, canvas, is_first }.render(reader, &Signals::handle()?)?,
            None => own_jobs::history_page(status.job.as_ref(), canvas)?,
        };
        // Signals act as usual while we print, which a pager may hold up for as long as it likes.
        view::print(&match size {
            _ if !status.watch || status.form == StatusForm::Json => page,
            Some(size) => redraw::over_last(&page, size),
            None => page + "\n",
        })?;
        if !status.watch || matches!(keyboard::pause(next)?, Next::Quit) {
            return Ok(());
        }
        is_first = false;
    }
}

struct Page<'a> {
    status: &'a Status,
    canvas: Canvas,
    /// On later pages, a job that is nowhere to be found has ended.
    is_first: bool,
}

impl Page<'_> {
    fn render(&self, reader: &mut Reader, signals: &Signals) -> Result<String> {
        let snapshot = reader.read(signals)?;
        let ledger = Ledger::open(&Ledger::path())?;
        let mut entries = ledger.entries()?;
        let waiters: Vec<Waiter> =
            entries.tickets.iter().filter_map(|&ticket| ledger.waiter(ticket).transpose()).collect::<Result<_>>()?;
        let owners = owners::find(&snapshot, &entries.claims);
        wait::apply_settings(&settings::read()?, &snapshot, &owners, &mut entries);
        let input = PolicyInput {
            snapshot: &snapshot,
            entries: &entries,
            records: &ledger,
            owners: &owners,
            now: Moment::now(),
        };
        if self.status.form == StatusForm::Free {
            return Ok(Card::all(&input).iter().map(|card| format!("{}\n", card.available().0)).collect());
        }
        let mut overview = Overview::new(&input, &ledger, waiters, &Names::new(signals))?;
        match &self.status.job {
            Some(job) => overview.keep_jobs(our_uid(), |id, pid, label| is_meant(job, id, pid, label.text())),
            None if self.status.mine => overview.keep_jobs(our_uid(), |_, _, _| true),
            None => {}
        }
        if self.status.form == StatusForm::Json { self.json(&overview) } else { self.table(overview) }
    }

    fn json(&self, overview: &Overview<'_>) -> Result<String> {
        let job = self.status.job.as_ref();
        let absent = job.filter(|_| !overview.has_jobs());
        if let Some(job) = absent.filter(|_| !self.status.history) {
            self.ended(job)?;
        }
        let mut report = json::render(overview);
        if self.status.history || absent.is_some() {
            report["history"] = own_jobs::history_json(job)?;
        }
        Ok(if self.status.watch { format!("{report}\n") } else { format!("{report:#}\n") })
    }

    fn table(&self, mut overview: Overview<'_>) -> Result<String> {
        let subject = match &self.status.job {
            Some(job) if !overview.has_jobs() => return self.ended(job),
            Some(_) => Subject::Job,
            None if self.status.mine => Subject::Mine,
            None => Subject::Machine,
        };
        if subject != Subject::Machine {
            overview.keep_their_gpus((subject == Subject::Mine).then(our_uid));
        }
        let notice = settings::read()?.notice;
        let table = Table { overview: &overview, subject, notice: notice.as_deref(), canvas: self.canvas };
        Ok(if subject == Subject::Job { table.render_jobs(own_jobs::details) } else { table.render() })
    }

    /// The page of a job that neither runs nor waits.
    fn ended(&self, job: &JobName) -> Result<String> {
        let name = escape(&job.0, 64);
        match own_jobs::ended_in_full(job, self.canvas)? {
            Some(page) => Ok(page),
            None if !self.is_first => Ok(format!("{name} has ended.\n")),
            None => Err(Error::failed(format!("you have no job with the id, PID or name '{name}'"))
                .hint("`gpurun status --mine` lists your jobs, and `gpurun status --history` those that have ended")),
        }
    }
}
