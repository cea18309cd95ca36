//! Enough of other programs' syntax to tell their own options from those of what they run.

/// Which of a program's options take a value. Names have no leading dashes, and spaces divide them.
#[derive(Clone, Copy)]
pub enum Syntax {
    /// These letters and these long options take a value.
    Valued { letters: &'static str, names: &'static str },
    /// These letters take a value, and so does every long option but `flags`.
    MostlyValued { letters: &'static str, flags: &'static str },
    /// Long options may have one dash. These take one value, and these two.
    Mpi { names: &'static str, pairs: &'static str },
}

pub fn is_among(name: &str, names: &str) -> bool {
    names.split_whitespace().any(|known| known == name)
}

pub fn is_python(program: &str) -> bool {
    program.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') == "python"
}

impl Syntax {
    pub const fn letters(letters: &'static str) -> Self {
        Self::Valued { letters, names: "" }
    }

    /// Reads up to the first word that is neither an option nor an option's value.
    pub fn parse<'a>(self, mut rest: &'a [&'a str]) -> Options<'a> {
        let mut given = Vec::new();
        while let [word, after @ ..] = rest
            && word.starts_with('-')
        {
            rest = after;
            let taken = match (self, word.strip_prefix("--")) {
                (_, Some("")) => break,
                (Self::Valued { letters, .. } | Self::MostlyValued { letters, .. }, None) => {
                    read_letters(&word[1..], letters, rest, &mut given)
                }
                (_, long) => self.read_name(long.unwrap_or(&word[1..]), rest, &mut given),
            };
            rest = rest.get(taken..).unwrap_or_default();
        }
        Options { given, rest }
    }

    /// Returns how many of the words `after` belong to the option.
    fn read_name<'a>(self, option: &'a str, after: &[&'a str], given: &mut Vec<(String, &'a str)>) -> usize {
        let (name, joined) = option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
        let (name, next) = (name.replace('_', "-"), after.first().copied().unwrap_or_default());
        let taken = match self {
            _ if joined.is_some() => 0,
            Self::Mpi { pairs, .. } if is_among(&name, pairs) => 2,
            Self::Valued { names, .. } | Self::Mpi { names, .. } => is_among(&name, names).into(),
            // A flag that is newer than our list must not swallow the next option, or the script.
            Self::MostlyValued { flags, .. } => {
                (!is_among(&name, flags) && !next.starts_with('-') && !next.ends_with(".py")).into()
            }
        };
        given.push((name, joined.unwrap_or(if taken > 0 { next } else { "" })));
        taken
    }
}

/// Reads a group like `-itd` or `-eNAME`. Returns how many of the words `after` belong to it.
fn read_letters<'a>(group: &'a str, valued: &str, after: &[&'a str], given: &mut Vec<(String, &'a str)>) -> usize {
    for (position, letter) in group.char_indices() {
        let tail = &group[position + letter.len_utf8()..];
        if !valued.contains(letter) && !tail.starts_with('=') {
            given.push((letter.into(), ""));
        } else if tail.is_empty() {
            given.push((letter.into(), after.first().copied().unwrap_or_default()));
            return 1;
        } else {
            given.push((letter.into(), tail.strip_prefix('=').unwrap_or(tail)));
            break;
        }
    }
    0
}

pub struct Options<'a> {
    /// Names, with `-` for `_`, and their values. A flag's value is empty.
    pub given: Vec<(String, &'a str)>,
    pub rest: &'a [&'a str],
}

impl<'a> Options<'a> {
    pub fn values(&self, names: &str) -> impl Iterator<Item = &'a str> {
        self.given.iter().filter(move |(name, _)| is_among(name, names)).map(|&(_, value)| value)
    }

    pub fn has(&self, names: &str) -> bool {
        self.values(names).last().is_some_and(|value| value != "false")
    }
}

/// A program that runs the command that follows its options.
struct Wrapper {
    programs: &'static str,
    subcommand: Option<&'static str>,
    syntax: Syntax,
    /// Words between the options and the command.
    operands: usize,
}

const fn wrapper(programs: &'static str, letters: &'static str, names: &'static str) -> Wrapper {
    Wrapper { programs, subcommand: None, syntax: Syntax::Valued { letters, names }, operands: 0 }
}

const WRAPPERS: [Wrapper; 10] = [
    wrapper("env", "uCS", "unset chdir"),
    wrapper("nohup setsid", "", ""),
    wrapper("nice", "n", "adjustment"),
    wrapper("stdbuf", "ioe", "input output error"),
    wrapper("sudo", "ugCDpRT", "user group chdir"),
    wrapper("time", "fo", "format output"),
    Wrapper { operands: 1, ..wrapper("timeout", "ks", "kill-after signal") },
    Wrapper { operands: 1, ..wrapper("taskset", "", "") },
    Wrapper { subcommand: Some("run"), ..wrapper("conda mamba micromamba", "np", "name prefix cwd") },
    Wrapper {
        subcommand: Some("run"),
        ..wrapper("uv poetry pdm pipenv pixi", "pwe", "python with extra group project directory env-file environment")
    },
];

#[derive(Clone, Copy, Default)]
pub struct Invocation<'a> {
    /// Without its folder. For `python -m`, the module.
    pub program: &'a str,
    pub arguments: &'a [&'a str],
}

impl<'a> Invocation<'a> {
    pub fn behind_wrappers(words: &'a [&'a str]) -> Self {
        std::iter::successors(Self::of(words), |outer| Self::of(outer.wrapped()?)).last().unwrap_or_default()
    }

    pub fn of(words: &'a [&'a str]) -> Option<Self> {
        let (path, arguments) = words.split_first()?;
        Some(Self { program: path.trim_end_matches('/').rsplit('/').next()?, arguments })
    }

    fn wrapped(self) -> Option<&'a [&'a str]> {
        if is_python(self.program) {
            let options = Syntax::letters("WX").parse(self.arguments);
            return options.has("m").then_some(options.rest);
        }
        self.wrapper().map(|(_, command)| command)
    }

    /// If this is a wrapper: its own options, and the command that it runs.
    pub fn wrapper(self) -> Option<(Options<'a>, &'a [&'a str])> {
        let wrapper = WRAPPERS.iter().find(|wrapper| is_among(self.program, wrapper.programs))?;
        let options = wrapper.syntax.parse(self.after(wrapper.subcommand)?);
        let rest = options.rest;
        Some((options, rest.get(wrapper.operands + rest.iter().take_while(|word| word.contains('=')).count()..)?))
    }

    /// The arguments that follow `subcommand`, which must come first.
    pub fn after(self, subcommand: Option<&str>) -> Option<&'a [&'a str]> {
        match subcommand {
            Some(subcommand) => {
                self.arguments.split_first().filter(|(first, _)| **first == subcommand).map(|(_, rest)| rest)
            }
            None => Some(self.arguments),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_is_found_behind_wrappers() {
        for (command, program) in [
            ("/usr/bin/env -u A B=1 nice -n 5 nohup ./bin/torchrun x", "torchrun"),
            ("timeout -s INT 1h sudo -u me docker run", "docker"),
            ("conda run -n tmux --no-capture-output uv run --with ssh python3.12 -u -m a.b -m c", "a.b"),
            ("python train.py -m srun", "python"),
            ("uv pip install deepspeed", "uv"),
            ("timeout -s", "timeout"),
            ("env - -é --=", "env"),
        ] {
            let words: Vec<&str> = command.split(' ').collect();
            assert_eq!(Invocation::behind_wrappers(&words).program, program, "{command}");
        }
    }
}
