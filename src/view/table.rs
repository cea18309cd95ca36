//! `status` for people.

use std::time::Duration;

use anstyle::{AnsiColor, Style};
use itertools::Itertools;
use unicode_width::UnicodeWidthStr;

use super::overview::{GpuRow, Overview, ProcessRow, ShareRow, WaiterRow};
use crate::gpu::{Gpu, Role};
use crate::ledger::format::ClaimKind;
use crate::text::{clip, escape, pad, plural};
use crate::units::{Mib, Moment, format_duration};

const PLAIN: Style = Style::new();
const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const USED: Style = AnsiColor::Red.on_default();
const PROMISED: Style = AnsiColor::Yellow.on_default();
const AVAILABLE: Style = AnsiColor::Green.on_default();
const ALARM: Style = AnsiColor::Red.on_default().bold();

/// The fewest waiters that a terminal shows, however full it is.
const SHORTEST_QUEUE: usize = 5;

#[derive(Clone, Copy)]
pub struct Canvas {
    /// Columns and rows. `None` in a pipe, where nothing is cut.
    pub size: Option<(usize, usize)>,
    pub has_colour: bool,
}

type Line = Vec<(Style, String)>;

pub fn render(overview: &Overview<'_>, canvas: Canvas) -> String {
    let layout = Layout::new(overview, canvas);
    let mut lines: Vec<Line> = overview.gpus.iter().flat_map(|row| layout.gpu(row)).collect();
    let [used, promised, available] = layout.glyphs();
    lines.push(match overview.gpus.is_empty() {
        true => vec![(PLAIN, "The NVIDIA driver shows no GPU.".to_owned())],
        false => [(USED, used, "used"), (PROMISED, promised, "promised"), (AVAILABLE, available, "available")]
            .into_iter()
            .flat_map(|(style, glyph, word)| [(style, glyph.to_owned()), (DIM, format!(" {word}  "))])
            .collect(),
    });
    let room = canvas.size.map_or(usize::MAX, |(_, rows)| rows.saturating_sub(lines.len() + 4));
    lines.extend(layout.queue(&overview.queue, room));
    lines.iter().map(|line| paint(line, canvas) + "\n").collect()
}

fn paint(line: &Line, canvas: Canvas) -> String {
    let mut room = canvas.size.map_or(usize::MAX, |(columns, _)| columns);
    let mut painted = String::new();
    for (position, (style, text)) in line.iter().enumerate() {
        let is_last = line[position + 1..].iter().all(|(_, text)| text.trim().is_empty());
        let text = clip(if is_last { text.trim_end() } else { text }, room);
        room = room.saturating_sub(text.width());
        painted += &if canvas.has_colour && !text.is_empty() { format!("{style}{text}{style:#}") } else { text };
    }
    painted
}

fn age(span: Duration) -> String {
    format_duration(Duration::from_secs(span.as_secs()))
}

/// `GPU 1`, or `GPUs 1, 2`; `None` for none.
fn listing<'a>(gpus: impl Iterator<Item = &'a Gpu>) -> Option<String> {
    match &gpus.map(Gpu::label).collect_vec()[..] {
        [] => None,
        [one] => Some(format!("GPU {one}")),
        several => Some(format!("GPUs {}", several.join(", "))),
    }
}

struct Layout<'a> {
    overview: &'a Overview<'a>,
    canvas: Canvas,
    now: Moment,
    label: usize,
    model: usize,
    bar: usize,
    user: usize,
    name: usize,
}

impl<'a> Layout<'a> {
    fn new(overview: &'a Overview<'a>, canvas: Canvas) -> Self {
        let columns = canvas.size.map_or(100, |(columns, _)| columns);
        let processes = || overview.gpus.iter().flat_map(|row| &row.processes);
        let users = overview.claims.iter().map(|(_, user)| user).chain(overview.queue.iter().map(|row| &row.user));
        let labels = overview
            .claims
            .iter()
            .map(|(claim, _)| &claim.record.label)
            .chain(overview.queue.iter().map(|row| &row.waiter.record.label));
        let names = labels
            .map(|label| escape(label.text(), 64).width())
            .chain(processes().map(|row| row.name.as_ref().map_or(1, |name| name.width() + 2)));
        let label = overview.gpus.iter().map(|row| row.gpu.label().len()).max().unwrap_or(1);
        let model = overview.gpus.iter().map(|row| model(row).width()).max().unwrap_or(0).min(columns / 4);
        Self {
            overview,
            canvas,
            now: overview.input.now,
            label,
            model,
            bar: columns.saturating_sub(label + model + 39).clamp(8, 80),
            user: users
                .chain(processes().filter_map(|row| row.user.as_ref()))
                .map(|user| user.width())
                .max()
                .unwrap_or(1)
                .min(columns / 8),
            name: names.max().unwrap_or(1).min(if canvas.size.is_some() { columns / 5 } else { 64 }),
        }
    }

    fn glyphs(&self) -> [&'static str; 3] {
        if self.canvas.has_colour { ["█", "▒", "░"] } else { ["#", "+", "."] }
    }

    fn gpu(&self, row: &GpuRow<'_>) -> Vec<Line> {
        let (gpu, memory) = (row.gpu, row.gpu.memory);
        let mut head = vec![
            (BOLD, format!("GPU {} ", pad(&gpu.label(), self.label))),
            (PLAIN, format!(" {}  ", pad(&model(row), self.model))),
        ];
        if let Some(fault) = &gpu.fault {
            head.push((ALARM, fault.to_string()));
        } else {
            let cells =
                |amount: Mib| ((amount.share_of(memory.usable()) * self.bar as f64).round() as usize).min(self.bar);
            let (used, taken) =
                (cells(memory.usable() - row.free), cells(memory.usable() - row.available.min(row.free)));
            let parts =
                [USED, PROMISED, AVAILABLE].into_iter().zip(self.glyphs()).zip([used, taken - used, self.bar - taken]);
            head.extend(parts.map(|((style, glyph), cells)| (style, glyph.repeat(cells))));
            head.push((BOLD, format!(" {:>9} available", row.available.to_string())));
            head.push(match gpu.load {
                _ if row.is_idle => (AVAILABLE, "  idle".to_owned()),
                Some(load) => (PLAIN, format!("  load {load}%")),
                None => (DIM, "  load ?".to_owned()),
            });
        }
        let mut lines = vec![head];
        if memory.total > Mib::ZERO {
            let reserved = memory.reserved.map(|reserved| format!("{} reserved + ", reserved.0)).unwrap_or_default();
            let (total, processes, unattributed, free) =
                (memory.total.0, row.in_processes.0, row.unattributed.0, row.free.0);
            lines.push(vec![(
                DIM,
                format!("  {total} MiB = {reserved}{processes} processes + {unattributed} unattributed + {free} free"),
            )]);
        }
        for share in &row.shares {
            let own = row.processes.iter().filter(|process| process.claim == Some(share.claim.id)).collect_vec();
            // A job that is its own only process takes one line.
            let alone = own.first().filter(|process| own.len() == 1 && Some(process.pid) == share.claim.pid);
            lines.extend(self.share(share, alone.is_some_and(|process| process.is_bare_context)));
            lines.extend(own.iter().filter(|_| alone.is_none()).map(|process| self.process(process)));
        }
        lines.extend(
            row.processes.iter().filter(|process| process.claim.is_none()).map(|process| self.process(process)),
        );
        lines
    }

    fn who(&self, user: &str, pid: Option<u32>, name: &str) -> String {
        format!(
            "  {} {:>7}  {}",
            pad(user, self.user),
            pid.map_or("-".to_owned(), |pid| pid.to_string()),
            pad(name, self.name)
        )
    }

    fn share(&self, share: &ShareRow<'_>, is_bare_context: bool) -> Vec<Line> {
        let record = &share.claim.record;
        let promise = if share.whole { "the whole GPU".to_owned() } else { share.promise.to_string() };
        let verb = match record.kind {
            ClaimKind::Reservation => "holds",
            ClaimKind::Gathering => "has gathered",
            ClaimKind::Pick => "picked",
            ClaimKind::Job if share.is_drawn_from_another => "draws",
            ClaimKind::Job => "claims",
        };
        let notes = [
            (share.held > Mib::ZERO && matches!(record.kind, ClaimKind::Job)).then(|| format!("{} held", share.held)),
            Some(
                record.until.map_or_else(
                    || age(self.now - record.granted),
                    |until| format!("ends in {}", age(until - self.now)),
                ),
            ),
            share.claim.awaits_processes.then(|| "waits for what its command left running".to_owned()),
            record.keep_warm.then(|| "kept warm".to_owned()),
            is_bare_context.then(|| "bare context".to_owned()),
        ];
        let line = vec![
            (PLAIN, self.who(&share.user, share.claim.pid, &escape(record.label.text(), 64))),
            (PLAIN, format!(" {:>9}  ", (share.used + share.held).to_string())),
            if share.is_over() {
                (ALARM, format!("over its claim of {promise}"))
            } else {
                (PROMISED, format!("{verb} {promise}"))
            },
        ];
        let mut lines = self.continued(line, ", ", DIM, &notes.into_iter().flatten().join(", "));
        if let Some(gpus) = listing(self.overview.strayed_to(share.claim.id)) {
            let last = lines.pop().unwrap_or_default();
            lines.extend(self.continued(last, ", ", ALARM, &format!("strayed to {gpus}")));
        }
        lines
    }

    /// `line` followed by `rest`, which moves to lines of its own where it does not fit.
    fn continued(&self, mut line: Line, joint: &str, style: Style, rest: &str) -> Vec<Line> {
        const INDENT: &str = "      ";
        let columns = self.canvas.size.map_or(usize::MAX, |(columns, _)| columns);
        if line.iter().map(|(_, text)| text.width()).sum::<usize>() + joint.len() + rest.width() <= columns {
            line.push((style, format!("{joint}{rest}")));
            return vec![line];
        }
        let room = columns.saturating_sub(INDENT.len());
        let fill = |row: String, word: String| {
            if row.width() + word.width() < room { Ok(format!("{row} {word}")) } else { Err((row, word)) }
        };
        let rows = rest.split(' ').map(str::to_owned).coalesce(fill);
        std::iter::once(line).chain(rows.map(|row| vec![(style, format!("{INDENT}{row}"))])).collect()
    }

    fn process(&self, process: &ProcessRow) -> Line {
        let name =
            format!("{}{}", if process.claim.is_some() { "└ " } else { "" }, process.name.as_deref().unwrap_or("?"));
        let stray = process.strayed_from.first().map(|&claim| {
            let has_claim = |row: &&GpuRow<'_>| row.shares.iter().any(|share| share.claim.id == claim);
            let home = listing(self.overview.gpus.iter().filter(has_claim).map(|row| row.gpu));
            format!("strayed from {}", home.as_deref().unwrap_or("its claim"))
        });
        let notes = [
            stray.as_deref(),
            match process.role {
                Role::Graphics => Some("graphics"),
                Role::MpsServer => Some("MPS server"),
                Role::Compute => (process.claim.is_none() && stray.is_none()).then_some("no claim"),
            },
            process.is_bare_context.then_some("bare context"),
        ];
        vec![
            (PLAIN, self.who(process.user.as_deref().unwrap_or("?"), Some(process.pid), &name)),
            (PLAIN, format!(" {:>9}  ", process.used.map_or("?".to_owned(), |used| used.to_string()))),
            (if stray.is_some() { ALARM } else { DIM }, notes.into_iter().flatten().join(", ")),
        ]
    }

    /// In about `room` lines. A reason that is the same as the one above is not repeated on a terminal.
    fn queue(&self, queue: &[WaiterRow], room: usize) -> Vec<Line> {
        if queue.is_empty() {
            return Vec::new();
        }
        let users = queue
            .iter()
            .counts_by(|row| &row.user)
            .into_iter()
            .sorted()
            .map(|(user, count)| format!("{user} {count}"))
            .join(", ");
        let mut lines = vec![
            Vec::new(),
            vec![(BOLD, format!("Queue: {}", plural(queue.len(), "waiter"))), (PLAIN, format!(" ({users})"))],
        ];
        for (position, row) in queue.iter().enumerate() {
            if lines.len() >= room && position >= SHORTEST_QUEUE && position + 1 < queue.len() {
                lines.push(vec![(
                    DIM,
                    format!("  and {} more; `gpurun status | less` lists them all", queue.len() - position),
                )]);
                break;
            }
            let who = format!(
                "{} {:>9}  ",
                self.who(&row.user, row.waiter.pid, &escape(row.waiter.record.label.text(), 64)),
                age(row.waited)
            );
            let is_repeated = self.canvas.size.is_some() && position > 0 && queue[position - 1].reason == row.reason;
            lines.extend(self.continued(
                vec![(PLAIN, who)],
                "",
                DIM,
                if is_repeated { "likewise" } else { &row.reason },
            ));
        }
        lines
    }
}

fn model(row: &GpuRow<'_>) -> String {
    row.gpu.name.as_deref().map_or("?".to_owned(), |name| escape(name.trim_start_matches("NVIDIA "), 60))
}
