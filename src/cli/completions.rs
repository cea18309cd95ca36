//! Completion scripts, generated from the options. After them they complete the wrapped command,
//! which clap's own generators do not.

use clap::{Arg, ArgAction, Command};
use itertools::Itertools;

use super::flags::{Shell, whole_command};

struct Flag {
    /// With their dashes.
    names: Vec<String>,
    help: String,
    value: Option<Value>,
    is_repeatable: bool,
}

struct Value {
    name: String,
    choices: String,
    /// It may be left out, and so must follow an `=`.
    is_optional: bool,
}

impl Value {
    fn is_job(&self) -> bool {
        self.name == "JOB"
    }

    fn is_file(&self) -> bool {
        self.name == "FILE"
    }
}

/// The launch, whose `word` is empty, or a subcommand.
struct Context {
    word: String,
    about: String,
    flags: Vec<Flag>,
    operands: String,
    takes_job: bool,
}

impl Context {
    fn new(word: &str, command: &Command) -> Self {
        let choices = |arg: &Arg| arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).join(" ");
        let flag = |arg: &Arg| Flag {
            names: (arg.get_short().map(|short| format!("-{short}")).into_iter())
                .chain(arg.get_long_and_visible_aliases().into_iter().flatten().map(|long| format!("--{long}")))
                .collect(),
            help: summary(arg.get_help()),
            value: arg.get_value_names().filter(|_| arg.get_action().takes_values()).map(|names| Value {
                name: names[0].to_string(),
                choices: choices(arg),
                is_optional: arg.is_require_equals_set(),
            }),
            is_repeatable: matches!(arg.get_action(), ArgAction::Append),
        };
        Self {
            word: word.to_owned(),
            about: summary(command.get_about()),
            flags: command.get_arguments().filter(|arg| !arg.is_positional() && !arg.is_hide_set()).map(flag).collect(),
            operands: command.get_positionals().map(choices).join(" "),
            takes_job: command.get_positionals().any(|arg| arg.get_id() == "job"),
        }
    }
}

/// The first clause, without the brackets that would end a description in zsh.
fn summary(help: Option<&clap::builder::StyledStr>) -> String {
    let text = help.map(ToString::to_string).unwrap_or_default();
    text.split([';', '(']).next().unwrap_or("").trim().replace(['`', '[', ']'], "")
}

/// For zsh and fish alike.
fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A regular expression for the words whose value is the next word: `--min-free`, `-m`, and `-m` last in `-qxm`.
fn valued(contexts: &[Context]) -> String {
    let flags = || contexts.iter().flat_map(|context| &context.flags);
    let takes_next_word = |flag: &&Flag| flag.value.as_ref().is_some_and(|value| !value.is_optional);
    let names = || flags().filter(takes_next_word).flat_map(|flag| &flag.names).unique();
    let letters = names().filter(|name| !name.starts_with("--")).map(|name| &name[1..]).join("");
    let long = names().filter_map(|name| name.strip_prefix("--")).join("|");
    format!("^(-[^-{letters}]*[{letters}]|--({long}))$")
}

pub fn script(shell: Shell) -> String {
    let mut command = whole_command();
    command.build();
    let subcommands = command.get_subcommands().map(|sub| Context::new(sub.get_name(), sub));
    let contexts: Vec<Context> = std::iter::once(Context::new("", &command)).chain(subcommands).collect();
    let words = contexts[1..].iter().map(|context| &context.word).join(" ");
    let (template, table) = match shell {
        Shell::Bash => (include_str!("templates/bash"), bash(&contexts)),
        Shell::Zsh => (include_str!("templates/zsh"), zsh(&contexts)),
        Shell::Fish => (include_str!("templates/fish"), fish(&contexts)),
    };
    template.replace("@TABLE@", &table).replace("@WORDS@", &words).replace("@VALUED@", &valued(&contexts))
}

fn bash(contexts: &[Context]) -> String {
    let options = contexts.iter().map(|context| {
        let names = context.flags.iter().flat_map(|flag| &flag.names).join(" ");
        let kind = if context.takes_job { " operand=job" } else { "" };
        format!("        '{}') options='{names}' operands='{}'{kind} ;;", context.word, context.operands)
    });
    let choices = contexts[0].flags.iter().filter_map(|flag| {
        let setting = match flag.value.as_ref()? {
            value if value.is_job() => "value='job'".to_owned(),
            value if value.is_file() => "value='file'".to_owned(),
            value if value.choices.is_empty() => return None,
            value => format!("choices='{}'", value.choices),
        };
        Some(format!("        {}) {setting} ;;", flag.names.join(" | ")))
    });
    format!(
        "    case $sub in\n{}\n    esac\n    case $option in\n{}\n    esac",
        options.format("\n"),
        choices.format("\n")
    )
}

fn zsh(contexts: &[Context]) -> String {
    let spec = |flag: &Flag, name: &String| {
        let rivals = if flag.is_repeatable { "*".to_owned() } else { format!("({})", flag.names.join(" ")) };
        let Some(value) = &flag.value else { return format!("{rivals}{name}[{}]", flag.help) };
        let (joint, colons) = match (name.starts_with("--"), value.is_optional) {
            (false, _) => ("+", ":"),
            (true, false) => ("=", ":"),
            (true, true) => ("=-", "::"),
        };
        let action = match value.choices.as_str() {
            _ if value.is_job() => "_gpurun_jobs".to_owned(),
            _ if value.is_file() => "_files".to_owned(),
            "" => " ".to_owned(),
            choices => format!("({choices})"),
        };
        format!("{rivals}{name}{joint}[{}]{colons}{}:{action}", flag.help, value.name)
    };
    let arm = |context: &Context| {
        let specs = context.flags.iter().flat_map(|flag| flag.names.iter().map(move |name| spec(flag, name)));
        let operand = (!context.operands.is_empty()).then(|| format!("1:shell:({})", context.operands));
        let job = context.takes_job.then(|| "1:job:_gpurun_jobs".to_owned());
        let lines = specs.chain(operand).chain(job).map(|spec| format!("      {}\n", quote(&spec))).join("");
        format!("    '{}') specs=(\n{lines}    ) ;;\n", context.word)
    };
    let described = |context: &Context| format!("    {}\n", quote(&format!("{}:{}", context.word, context.about)));
    format!(
        "  subcommands=(\n{}  )\n  case $sub in\n{}  esac",
        contexts[1..].iter().map(described).join(""),
        contexts.iter().map(arm).join("")
    )
}

fn fish(contexts: &[Context]) -> String {
    let mut lines = Vec::new();
    for context in contexts {
        let within = format!(
            "complete -c gpurun -n '__gpurun_in {}'",
            if context.word.is_empty() { "launch" } else { &context.word }
        );
        if !context.word.is_empty() {
            lines.push(format!(
                "complete -c gpurun -n __gpurun_at_start -a {} -d {}",
                context.word,
                quote(&context.about)
            ));
        }
        if !context.operands.is_empty() {
            lines.push(format!("{within} -a '{}'", context.operands));
        }
        if context.takes_job {
            lines.push(format!("{within} -a '(__gpurun_jobs)'"));
        }
        for flag in &context.flags {
            let names = flag.names.iter().map(|name| {
                name.strip_prefix("--").map_or_else(|| format!("-s {}", &name[1..]), |long| format!("-l {long}"))
            });
            let value = flag.value.as_ref().map(|value| match value.choices.as_str() {
                _ if value.is_job() => " -x -a '(__gpurun_jobs)'".to_owned(),
                _ if value.is_file() => " -r -F".to_owned(),
                "" => " -x".to_owned(),
                choices => format!(" {} -a '{choices}'", if value.is_optional { "-f" } else { "-x" }),
            });
            lines.push(format!("{within} {}{} -d {}", names.format(" "), value.unwrap_or_default(), quote(&flag.help)));
        }
    }
    lines.join("\n")
}
