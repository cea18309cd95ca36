//! Arguments and environment → a validated action.

pub mod completions;
mod flags;
mod hints;
#[cfg(test)]
mod manual;

use std::ffi::OsString;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};

use self::flags::{LaunchFlags, Shell, SubcommandFlags, WaitFlags, Word};
use crate::commands::hold::Hold;
use crate::commands::launch::{Auto, JobOptions, Launch, Protection};
use crate::commands::pick::Pick;
use crate::commands::status::{Status, StatusForm};
use crate::error::{Error, Result};
use crate::ledger::format::Label;
use crate::request::{Filter, Ids, JobName, Limit, OwnRules, Request, Selector, Size, Verbosity, WaitOptions};
use crate::sys::startup::variable;
use crate::text::escape;
use crate::units::format_duration;
use crate::values::{self, MinFree};

pub enum Action {
    Launch(Box<Launch>),
    Follow(Vec<JobName>, Verbosity),
    Cancel(Vec<JobName>, Verbosity),
    Hold(Hold),
    Pick(Pick),
    Status(Status),
    Doctor,
    Completions(Shell),
    /// For the completion scripts.
    JobNames,
    /// Help or the version.
    Print(clap::Error),
}

fn first_word(arguments: &[OsString]) -> &str {
    arguments.get(1).and_then(|word| word.to_str()).unwrap_or_default()
}

/// Told from the first word alone, which takes far less time than parsing.
pub fn looks_like_launch(arguments: &[OsString]) -> bool {
    let word = first_word(arguments);
    !Word::has_subcommand(word) && !["", "-h", "--help", "-V", "--version", "--follow", "--cancel"].contains(&word)
}

/// Whether this is `pick --export`. Told without parsing, so that it holds for bad usage too.
pub fn is_for_eval(arguments: &[OsString]) -> bool {
    let is_export = |word: &OsString| word.to_string_lossy().split('=').next() == Some("--export");
    first_word(arguments) == "pick" && arguments.iter().any(is_export)
}

pub fn parse(arguments: Vec<OsString>) -> Result<Action> {
    let parsed = match Word::has_subcommand(first_word(&arguments)) {
        true => SubcommandFlags::try_parse_from(&arguments).map(|flags| subcommand(flags.word)),
        false => LaunchFlags::command()
            .try_get_matches_from(&arguments)
            .and_then(|matches| LaunchFlags::from_arg_matches(&matches).map(|flags| without_word(flags, &matches))),
    };
    parsed.unwrap_or_else(|refusal| {
        if refusal.use_stderr() { Err(usage_error(&refusal, &arguments)) } else { Ok(Action::Print(refusal)) }
    })
}

/// Whether the defaults in the environment can be read.
pub fn check_defaults() -> Result<()> {
    parse(vec!["gpurun".into(), "true".into()]).map(drop)
}

/// Clap's message, in the shape of gpurun's own errors.
fn usage_error(refusal: &clap::Error, arguments: &[OsString]) -> Error {
    let text = refusal.render().to_string();
    let message: Vec<&str> = text.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
    let tip = text.lines().filter_map(|line| line.trim().strip_prefix("tip: ")).find(|tip| !tip.starts_with("to pass"));
    let hint = hints::corrected(refusal, arguments).or(tip.map(str::to_owned));
    Error::failed(escape(message.join(" ").trim_start_matches("error: "), 400))
        .hint(hint.unwrap_or_else(|| "see gpurun --help".to_owned()))
}

fn without_word(mut flags: LaunchFlags, matches: &ArgMatches) -> Result<Action> {
    let (option, jobs, action): (_, _, fn(_, _) -> _) = match (flags.follow.take(), flags.cancel.take()) {
        (Some(jobs), _) => ("follow", jobs, Action::Follow),
        (_, Some(jobs)) => ("cancel", jobs, Action::Cancel),
        (None, None) => return launch(flags),
    };
    let is_misplaced = |arg: &&clap::Arg| {
        let id = arg.get_id().as_str();
        ![option, "quiet", "verbose", "command"].contains(&id)
            && matches.value_source(id) == Some(ValueSource::CommandLine)
    };
    let example = format!("for example: gpurun --{option} train.py; JOB is a name, an id or a PID");
    if let Some(other) = LaunchFlags::command().get_arguments().find(is_misplaced).and_then(clap::Arg::get_long) {
        return Err(Error::failed(format!("--{other} cannot be used with --{option}")).hint(example));
    }
    // Those that follow another option are taken for a command.
    match jobs.iter().chain(&flags.command).map(job_name).collect::<Vec<_>>() {
        jobs if jobs.is_empty() => Err(Error::failed(format!("--{option} needs a job")).hint(example)),
        jobs => Ok(action(jobs, verbosity(&flags.options))),
    }
}

/// Cut as a label is, so that a long name finds its jobs.
fn job_name(word: &OsString) -> JobName {
    JobName(Label::new(&word.to_string_lossy(), None).program)
}

fn verbosity(flags: &WaitFlags) -> Verbosity {
    match (flags.quiet, flags.verbose) {
        (true, _) => Verbosity::Quiet,
        (_, true) => Verbosity::Verbose,
        _ => Verbosity::Normal,
    }
}

fn keeps_history() -> Result<bool> {
    let parse = |text: &str| match &*text.trim().to_lowercase() {
        "on" | "1" | "yes" | "true" => Ok(true),
        "off" | "0" | "no" | "false" => Ok(false),
        _ => Err("write on or off".to_owned()),
    };
    Ok(or_variable(None, "GPURUN_HISTORY", parse)?.unwrap_or(true))
}

fn launch(flags: LaunchFlags) -> Result<Action> {
    let (mut options, auto) = wait_options(flags.options)?;
    if flags.command.is_empty() {
        return Err(Error::failed("no command to run")
            .hint("for example: gpurun --min-free 10G python train.py; see gpurun --help"));
    }
    options.request.gather = flags.hold.is_some() && options.request.count.is_several();
    options.own = OwnRules { first: flags.first, max_jobs: flags.max_jobs, quota: flags.quota };
    if auto.is_some() && flags.limit.is_some() {
        return Err(Error::failed("--limit cannot be used with --min-free auto, whose claim grows with the job")
            .hint("give a size, as in -m 10G --limit=hard, or leave out --limit"));
    }
    if flags.retries.is_some() && !flags.detach {
        return Err(Error::failed("--retries needs --detach")
            .hint("add -d; `gpurun --follow` then prints the job's output, and exits with its status"));
    }
    let retries = flags.retries.unwrap_or(0);
    let may_grow =
        auto.is_some() || (retries > 0 && options.request.min_free.is_some() && flags.limit != Some(Limit::Hard));
    if flags.limit == Some(Limit::Hard) && options.request.min_free.is_none() {
        return Err(Error::failed("--limit=hard needs --min-free")
            .hint("say how much the job may have, as in -m 10G --limit=hard"));
    }
    if flags.log.is_some() && !flags.detach {
        return Err(Error::failed("--log needs --detach").hint("add -d, or redirect the command's output in the shell"));
    }
    Ok(Action::Launch(Box::new(Launch {
        options,
        auto,
        job: JobOptions {
            detach: flags.detach,
            log: flags.log,
            after: flags.after.iter().map(job_name).collect(),
            max_time: flags.max_time,
            notify: flags.notify,
            keeps_history: keeps_history()?,
            retries,
        },
        protection: Protection { hold: flags.hold, limit: flags.limit, may_grow },
        ids: ids(flags.ids)?,
        fallback_cpu: flags.fallback_cpu,
        second_guess: hints::second_guess(&flags.command),
        command: flags.command,
    })))
}

fn subcommand(word: Word) -> Result<Action> {
    Ok(match word {
        Word::Hold(flags) => Action::Hold(Hold {
            options: with_fixed_size(flags.options, "hold")?,
            span: flags.span,
            keep_warm: flags.keep_warm,
            for_job: flags.for_job.map(|name| name.to_string_lossy().into_owned()),
        }),
        Word::Pick(flags) => Action::Pick(Pick {
            options: with_fixed_size(flags.options, "pick")?,
            span: flags.span,
            pid: flags.pid,
            ids: ids(flags.ids)?,
            export: flags.export,
        }),
        Word::Status(flags) => Action::Status(Status {
            form: match (flags.json, flags.free) {
                (true, _) => StatusForm::Json,
                (_, true) => StatusForm::Free,
                _ => StatusForm::Table,
            },
            watch: flags.watch,
            job: flags.job.as_ref().map(job_name),
            mine: flags.mine,
            history: flags.history,
        }),
        Word::Doctor => Action::Doctor,
        Word::Completions { shell, jobs: false } => Action::Completions(shell),
        Word::Completions { jobs: true, .. } => Action::JobNames,
    })
}

/// The flag's value or else the variable's, which is not even read when the flag is given.
fn or_variable<T>(
    flag: Option<T>,
    name: &str,
    parse: impl Fn(&str) -> std::result::Result<T, String>,
) -> Result<Option<T>> {
    match (flag, variable(name)) {
        (None, Some(text)) => parse(&text).map(Some).map_err(|cause| {
            Error::failed(escape(&format!("invalid value '{text}' in {name}: {cause}"), 400))
                .hint(format!("correct or unset {name}"))
        }),
        (flag, _) => Ok(flag),
    }
}

fn ids(flag: Option<Ids>) -> Result<Ids> {
    let parse = |text: &str| Ids::from_str(text.trim(), true).map_err(|_| "write auto, index or uuid".to_owned());
    Ok(or_variable(flag, "GPURUN_IDS", parse)?.unwrap_or_default())
}

fn selectors(lists: Vec<values::List>, name: &str) -> Result<Vec<Selector>> {
    let typed = (!lists.is_empty()).then(|| lists.into_iter().flat_map(|list| list.0).collect());
    Ok(or_variable(typed, name, |text| values::list(text).map(|list| list.0))?.unwrap_or_default())
}

/// For a subcommand, which has no runs to go by. An `auto` from a shell's profile must not break it.
fn with_fixed_size(flags: WaitFlags, word: &str) -> Result<WaitOptions> {
    if matches!(flags.min_free, Some(MinFree::Auto(_))) {
        return Err(Error::failed(format!(
            "--min-free auto needs a command whose runs it can go by, and {word} has none"
        ))
        .hint(format!("give a size, as in gpurun {word} -m 10G")));
    }
    let (mut options, auto) = wait_options(flags)?;
    options.request.min_free = options.request.min_free.or(auto.and_then(|auto| auto.fallback));
    Ok(options)
}

/// Under `auto`, the request has no size yet.
fn wait_options(flags: WaitFlags) -> Result<(WaitOptions, Option<Auto>)> {
    let (min_free, auto) = match or_variable(flags.min_free, "GPURUN_MIN_FREE", values::min_free)? {
        Some(MinFree::Auto(_)) if flags.up_to.is_some() => {
            return Err(Error::failed("--up-to cannot be used with --min-free auto")
                .hint("a job that sizes itself by its promise needs a fixed least, as in -m 10G --up-to 40G"));
        }
        Some(MinFree::Auto(fallback)) => (None, Some(Auto { fallback })),
        Some(MinFree::Fixed(size)) => (Some(size), None),
        None => (None, None),
    };
    let options = WaitOptions {
        verbosity: verbosity(&flags),
        request: Request {
            min_free,
            up_to: flags.up_to,
            exclusive: flags.exclusive,
            count: flags.gpus.unwrap_or_default(),
            max_util: or_variable(flags.max_util, "GPURUN_MAX_UTIL", values::percent)?,
            pack: flags.pack,
            ..Request::default()
        },
        filter: Filter {
            only_is_explicit: !flags.only.is_empty(),
            only: selectors(flags.only, "GPURUN_ONLY")?,
            exclude: selectors(flags.exclude, "GPURUN_EXCLUDE")?,
            model: flags.model,
        },
        own: OwnRules::default(),
        stable_for: flags.stable_for.unwrap_or_default(),
        timeout: or_variable(
            flags.no_wait.then_some(Duration::ZERO).or(flags.timeout),
            "GPURUN_TIMEOUT",
            values::duration,
        )?,
        interval: flags.interval.filter(|interval| !interval.is_zero()),
        name: flags.name.map(|name| name.to_string_lossy().into_owned()),
    };
    check_consistent(&options)?;
    Ok((options, auto))
}

fn check_consistent(options: &WaitOptions) -> Result<()> {
    if let Some(most) = options.request.up_to {
        let least = options.request.min_free.ok_or_else(|| {
            Error::failed("--up-to needs --min-free")
                .hint("say the least that the job can start with, as in -m 10G --up-to 40G")
        })?;
        let is_backwards = match (least, most) {
            (Size::Mib(least), Size::Mib(most)) => most < least,
            (Size::Millionths(least), Size::Millionths(most)) => most < least,
            _ => false,
        };
        if is_backwards {
            return Err(Error::failed(format!("--up-to {most} is less than --min-free {least}")).hint("swap them"));
        }
    }
    if !options.stable_for.is_zero() && options.timeout.is_some_and(|timeout| timeout <= options.stable_for) {
        return Err(Error::failed(format!(
            "--stable-for {} cannot be met before gpurun gives up",
            format_duration(options.stable_for)
        ))
        .hint("give a --timeout longer than that"));
    }
    Ok(())
}
