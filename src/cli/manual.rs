//! Keeps the generated files in step with the options. `UPDATE_GENERATED=1 cargo test` rewrites them.
//!
//! clap_mangen renders the man page's opening sections and every option. The subcommands and the end of
//! `--help` are laid out here: clap_mangen refers to a page for each subcommand, which gpurun does not
//! ship, and runs the examples and tables together under the heading EXTRA.

use std::io::{self, Write};

use clap::{Arg, Command};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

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

Other gpurun launches respect the claim, which lasts as long as the command, or any process of the job on its GPUs. \
A claim allocates nothing; --hold also keeps out programs that know nothing of gpurun, and --limit=hard keeps the job \
within its claim.

gpurun's options end at the command's first word. Its own messages go to standard error.";

/// One part of a page, without the definitions that clap_mangen and roff put before each.
fn part(render: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> String {
    let mut bytes = Vec::new();
    render(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap().strip_prefix(&Roff::new().render()).unwrap().to_owned()
}

/// clap_mangen leaves out an option's aliases, and the text of one that `-h` hides.
fn spell_out(arg: Arg) -> Arg {
    let mut text = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    text.extend(arg.get_visible_aliases().into_iter().flatten().map(|alias| format!(" [alias: --{alias}]")));
    arg.long_help(text.replace('`', ""))
}

/// A command's options, with no heading but those of their groups.
fn options(command: Command) -> String {
    let man = Man::new(command.mut_args(spell_out));
    part(|out| man.render_options_section(out)).replace(".SH OPTIONS\n", "").replace(".SH ", ".SS ")
}

fn subcommand(command: &Command) -> String {
    let (own, shared): (Vec<_>, Vec<_>) = command.get_arguments().partition(|arg| arg.get_help_heading().is_none());
    let mut roff = Roff::new();
    roff.control("SS", ["gpurun", command.get_name()]).text([roman(format!("{}.", command.get_about().unwrap()))]);
    if !shared.is_empty() {
        roff.text([roman("Takes the request and waiting options too.")]);
    }
    part(|out| roff.to_writer(out)) + &options(Command::new("gpurun").disable_help_flag(true).args(own))
}

/// A section at the end of `--help`: two columns, or else prose.
fn section(text: &str) -> String {
    let (title, body) = text.split_once(":\n").unwrap();
    let mut roff = Roff::new();
    roff.control("SH", [title.to_uppercase().as_str()]);
    for line in body.lines().map(str::trim) {
        match line.split_once("  ") {
            Some((term, text)) => roff.control("TP", []).text([bold(term)]).text([roman(text.trim())]),
            None => roff.text([roman(line)]),
        };
    }
    part(|out| roff.to_writer(out))
}

fn man_page() -> String {
    let command = whole_command().long_about(DESCRIPTION);
    // An empty date must be quoted, or the version takes its place.
    let man = Man::new(command.clone()).title("GPURUN").date("\"\"");
    let mut page = Roff::new().render() + &part(|out| man.render_title(out));
    // Unjustified and unhyphenated, so that no option or variable is broken in two.
    page += ".ad l\n.nh\n";
    page += &part(|out| man.render_name_section(out));
    page += &part(|out| man.render_synopsis_section(out));
    page += &part(|out| man.render_description_section(out));
    page += &format!(".SH OPTIONS\n{}", options(command.clone()));
    page += ".SH SUBCOMMANDS\nA subcommand counts only as the first argument.\n";
    page.extend(command.get_subcommands().map(subcommand));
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
