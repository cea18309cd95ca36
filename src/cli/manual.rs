//! Keeps the generated files in step with the options. `UPDATE_GENERATED=1 cargo test` rewrites them.

use super::flags::EXAMPLES;
use super::{Shell, completions, whole_command};

fn check(path: &str, expected: &str) {
    let file = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        std::fs::write(&file, expected).unwrap();
    }
    assert!(std::fs::read_to_string(file).unwrap() == expected, "{path} is stale; run UPDATE_GENERATED=1 cargo test");
}

fn man_page() -> std::io::Result<String> {
    let mut command = whole_command();
    command.build();
    let man = clap_mangen::Man::new(command.clone());
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    page.extend(b".SH SYNOPSIS\n.nf\n\\fBgpurun\\fR [\\fIOPTIONS\\fR] [\\-\\-] \\fICOMMAND\\fR [\\fIARG\\fR]...\n");
    page.extend(b"\\fBgpurun\\fR \\fBhold\\fR|\\fBpick\\fR|\\fBstatus\\fR|\\fBdoctor\\fR|\\fBcompletions\\fR [\\fIOPTIONS\\fR]\n.fi\n");
    man.render_options_section(&mut page)?;
    let mut page = String::from_utf8_lossy(&page).into_owned()
        + ".SH SUBCOMMANDS\nA subcommand counts only as the first argument.\n";
    for sub in command.get_subcommands() {
        page += &format!(".SS gpurun {}\n{}.\n", sub.get_name(), sub.get_about().unwrap());
        if sub.get_arguments().any(|arg| arg.get_help_heading().is_some()) {
            page += "Takes the request and waiting options too.\n";
        }
        for arg in sub
            .get_arguments()
            .filter(|arg| arg.get_help_heading().is_none() && arg.get_id() != "help" && !arg.is_positional())
        {
            let default = arg.get_default_values().first().filter(|_| arg.get_action().takes_values());
            let default = default.map(|value| format!(" (default {})", value.display())).unwrap_or_default();
            page += &format!(".TP\n.B {}\n{}{default}\n", arg.to_string().replace('-', "\\-"), arg.get_help().unwrap());
        }
    }
    for section in EXAMPLES.split("\n\n") {
        let (title, body) = section.split_once(":\n").unwrap();
        let lines: Vec<&str> = body.lines().map(|line| &line[2..]).collect();
        page += &format!(".SH {}\n.nf\n{}\n.fi\n", title.to_uppercase(), lines.join("\n").replace('-', "\\-"));
    }
    Ok(page + ".SH SEE ALSO\n.BR nvidia\\-smi (1),\n.BR timeout (1)\n")
}

#[test]
fn the_completions_are_current() {
    check("completions/gpurun.bash", &completions::script(Shell::Bash));
    check("completions/_gpurun", &completions::script(Shell::Zsh));
    check("completions/gpurun.fish", &completions::script(Shell::Fish));
}

#[test]
fn the_man_page_is_current() {
    check("docs/gpurun.1", &man_page().unwrap());
}
