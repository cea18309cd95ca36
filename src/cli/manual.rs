//! Keeps the generated files in step with the options. `UPDATE_GENERATED=1 cargo test` rewrites them.

use clap::Arg;
use itertools::Itertools;

use super::completions;
use super::flags::{EXAMPLES, Shell, whole_command};

fn check(path: &str, expected: &str) {
    let file = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        std::fs::write(&file, expected).unwrap();
    }
    assert!(std::fs::read_to_string(file).unwrap() == expected, "{path} is stale; run UPDATE_GENERATED=1 cargo test");
}

const DESCRIPTION: &str = "\
gpurun waits until the GPUs that you ask for are free, claims them, sets CUDA_VISIBLE_DEVICES and replaces itself \
with COMMAND. With no options it asks for one idle GPU, all to itself, and waits as long as it takes.

Other gpurun launches respect the claim, which lasts as long as the command's process. A claim allocates nothing; \
--hold also keeps out programs that know nothing of gpurun.

gpurun's options end at the command's first word. Its own messages go to standard error.";

/// Paragraphs as roff, in which options and quotes stay fit to paste.
fn roff(text: &str) -> String {
    let text = text.replace('\\', r"\e").replace('-', r"\-").replace('\'', r"\(aq").replace('`', "");
    text.replace("\n\n", "\n.sp\n")
}

fn entry(term: &str, text: &str) -> String {
    format!(".TP\n{term}\n{}\n", roff(text))
}

fn option(arg: &Arg) -> String {
    let short = arg.get_short().map(|short| format!("-{short}"));
    let long = arg.get_long_and_visible_aliases().into_iter().flatten().map(|long| format!("--{long}"));
    let mut term = short.into_iter().chain(long).map(|name| format!(r"\fB{}\fR", roff(&name))).join(", ");
    let mut text = arg.get_long_help().or(arg.get_help()).unwrap().to_string();
    if arg.get_action().takes_values() {
        let choices = arg.get_possible_values().iter().map(|value| roff(value.get_name())).join("|");
        let value = match choices.is_empty() || arg.is_hide_possible_values_set() {
            true => format!(r"\fI{}\fR", arg.get_value_names().unwrap()[0]),
            false => choices,
        };
        term += &if arg.is_require_equals_set() { format!("[={value}]") } else { format!(" {value}") };
        text.extend(arg.get_default_values().iter().map(|value| format!(" (default {})", value.display())));
    }
    entry(&term, &text)
}

/// A section at the end of `--help`: two columns, or else prose.
fn section(text: &str) -> String {
    let (title, body) = text.split_once(":\n").unwrap();
    let lines = body.lines().map(|line| match line.trim().split_once("  ") {
        Some((term, text)) => entry(&format!(r"\fB{}\fR", roff(term)), text.trim()),
        None => roff(line.trim()) + "\n",
    });
    format!(".SH {}\n{}", title.to_uppercase(), lines.format(""))
}

fn man_page() -> String {
    let mut command = whole_command();
    command.build();
    // Unjustified and unhyphenated, so that no option or variable is broken in two.
    let mut page = format!(".TH GPURUN 1 \"\" \"gpurun {}\"\n.ad l\n.nh\n", command.get_version().unwrap());
    page += &format!(".SH NAME\ngpurun \\- {}\n", command.get_about().unwrap());
    page += ".SH SYNOPSIS\n.nf\n\\fBgpurun\\fR [\\fIOPTIONS\\fR] [\\-\\-] \\fICOMMAND\\fR [\\fIARG\\fR]...\n";
    let words = command.get_subcommands().map(|sub| format!(r"\fB{}\fR", sub.get_name())).join("|");
    page += &format!("\\fBgpurun\\fR {words} [\\fIOPTIONS\\fR]\n.fi\n");
    page += &format!(".SH DESCRIPTION\n{}\n.SH OPTIONS\n", roff(DESCRIPTION));
    let options = || command.get_arguments().filter(|arg| !arg.is_positional());
    for heading in options().map(Arg::get_help_heading).unique() {
        page += &format!(".SS {}\n", heading.unwrap_or("Help"));
        page.extend(options().filter(|arg| arg.get_help_heading() == heading).map(option));
    }
    page += ".SH SUBCOMMANDS\nA subcommand counts only as the first argument.\n";
    for sub in command.get_subcommands() {
        let choices = sub.get_positionals().flat_map(Arg::get_possible_values);
        let operand = choices.map(|value| value.get_name().to_owned()).join("|");
        page += format!(".SS gpurun {} {operand}", sub.get_name()).trim_end();
        page += &format!("\n{}.\n", roff(&sub.get_about().unwrap().to_string()));
        if sub.get_arguments().any(|arg| arg.get_help_heading().is_some()) {
            page += "Takes the request and waiting options too.\n";
        }
        let is_own = |arg: &&Arg| arg.get_help_heading().is_none() && arg.get_id() != "help" && !arg.is_positional();
        page.extend(sub.get_arguments().filter(is_own).map(option));
    }
    page.extend(EXAMPLES.split("\n\n").map(section));
    page + ".SH SEE ALSO\n.BR nvidia\\-smi (1),\n.BR timeout (1)\n"
}

#[test]
fn the_completions_are_current() {
    check("completions/gpurun.bash", &completions::script(Shell::Bash));
    check("completions/_gpurun", &completions::script(Shell::Zsh));
    check("completions/gpurun.fish", &completions::script(Shell::Fish));
}

#[test]
fn the_man_page_is_current() {
    check("docs/gpurun.1", &man_page());
}
