//! Which GPUs' names `--model` means.

/// Whether `name` is one of the comma-separated `models`, on a machine whose GPUs have the names `all`.
pub fn selects(models: &str, name: &str, all: &[String]) -> bool {
    let mut models = models.split(',').map(str::trim).filter(|model| !model.is_empty()).peekable();
    models.peek().is_none()
        || models.any(|model| {
            let own = likeness(model, name);
            own > Likeness::None && all.iter().all(|other| likeness(model, other) <= own)
        })
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Likeness {
    None,
    PartOfAWord,
    WholeWords,
}

fn likeness(model: &str, name: &str) -> Likeness {
    let (wanted, words) = (words(model).concat(), words(name));
    // Without separators a match must begin with a word, or `a10` would be found in `NVIDIA 1080`.
    let runs = (0..words.len()).flat_map(|first| (first..words.len()).map(move |last| first..=last));
    let of_run = |run: String| match run.strip_prefix(&wanted).filter(|_| !wanted.is_empty()) {
        Some("") => Likeness::WholeWords,
        Some(_) => Likeness::PartOfAWord,
        None => Likeness::None,
    };
    let as_typed = name.to_lowercase().contains(&model.to_lowercase()).then_some(Likeness::PartOfAWord);
    runs.map(|run| of_run(words[run].concat())).chain(as_typed).max().unwrap_or(Likeness::None)
}

fn words(text: &str) -> Vec<String> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}
