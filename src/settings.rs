//! The machine's settings: `/etc/gpurun.toml`, or the file that `GPURUN_CONFIG` names.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result};
use crate::request::Selector;
use crate::text::escape;
use crate::units::Moment;
use crate::values;

const DEFAULT_PATH: &str = "/etc/gpurun.toml";
const VARIABLE: &str = "GPURUN_CONFIG";
pub const KEYS: &str = "exclude, quota, max-time, ignore, dir and notice";
const LARGEST: u64 = 64 * 1024;
/// The file is checked no more often than this, and a change counts once two checks in a row have seen it. So
/// a file that is being written is not read, and a waiter has a change within two heartbeats.
const RECHECK: Duration = Duration::from_millis(500);
/// For this long after a change, an administrator may be about to reset an excluded GPU.
const RESET_WINDOW: Duration = Duration::from_secs(120);
/// The kernel keeps this many bytes of a process's name.
const PROCESS_NAME: usize = 15;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// `None` where there is no file.
    pub path: Option<PathBuf>,
    pub modified: Option<SystemTime>,
    pub exclude: Vec<Selector>,
    pub quota: Option<u32>,
    pub max_time: Option<Duration>,
    pub ignore: Vec<String>,
    pub dir: Option<PathBuf>,
    /// Untrusted text.
    pub notice: Option<String>,
    /// Keys that this version does not know, with their lines.
    pub unknown: Vec<(String, usize)>,
    /// Why the file cannot be read any more. These are then the settings that it had before.
    pub fault: Option<String>,
}

/// Changes whenever the file does. `None` where there is none.
type Stamp = Option<(u64, u64, i64, i64)>;

struct Reading {
    path: PathBuf,
    settings: Settings,
    /// Of the file that was read last, and of the one that the last check saw.
    read: Stamp,
    seen: Stamp,
    checked: Moment,
}

static READING: Mutex<Option<Reading>> = Mutex::new(None);

/// As the file is now, which costs a launch one call however often it asks. A process that has read the file once
/// follows its changes, and keeps the last good settings if it breaks.
pub fn read() -> Result<Settings> {
    let mut known = READING.lock().unwrap_or_else(PoisonError::into_inner);
    let reading = match &mut *known {
        Some(reading) => reading,
        unknown => unknown.insert(Reading::first()?),
    };
    reading.follow();
    Ok(reading.settings.clone())
}

/// Whether the settings, as they were last read, exclude a GPU and have just been saved or touched.
pub fn expects_reset() -> bool {
    let known = READING.lock().unwrap_or_else(PoisonError::into_inner);
    let modified = known.as_ref().filter(|it| !it.settings.exclude.is_empty()).and_then(|it| it.settings.modified);
    modified.and_then(|modified| modified.elapsed().ok()).is_some_and(|age| age < RESET_WINDOW)
}

impl Reading {
    fn first() -> Result<Self> {
        let named = std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        // Absolute, since helpers change directory.
        let path = named.map_or(DEFAULT_PATH.into(), |path| std::path::absolute(&path).unwrap_or_else(|_| path.into()));
        let (settings, stamp) = load(&path)?;
        Ok(Self { path, settings, read: stamp, seen: stamp, checked: Moment::now() })
    }

    fn follow(&mut self) {
        if !(self.checked + RECHECK).has_passed() {
            return;
        }
        self.checked = Moment::now();
        let stamp = self.path.metadata().ok().as_ref().and_then(stamp);
        if std::mem::replace(&mut self.seen, stamp) != stamp || stamp == self.read {
            return;
        }
        match load(&self.path) {
            Ok((settings, loaded)) if loaded == stamp => (self.settings, self.read) = (settings, stamp),
            Ok(_) => {}
            Err(error) => (self.settings.fault, self.read) = (Some(error.message), stamp),
        }
    }
}

fn stamp(file: &Metadata) -> Stamp {
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

fn shown(path: &Path) -> String {
    escape(&path.to_string_lossy(), 200)
}

fn load(path: &Path) -> Result<(Settings, Stamp)> {
    let mut bytes = Vec::new();
    let mut read = || -> io::Result<Metadata> {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
        let before = file.metadata()?;
        file.take(LARGEST + 1).read_to_end(&mut bytes)?;
        Ok(before)
    };
    let is_default = path == Path::new(DEFAULT_PATH);
    let unreadable = |why: &str| {
        let hint = if is_default { "have root mend it".to_owned() } else { format!("correct or unset {VARIABLE}") };
        Error::failed(format!("cannot read the settings in {}: {why}", shown(path))).hint(hint)
    };
    match read() {
        Err(cause) if is_default && cause.kind() == io::ErrorKind::NotFound => Ok((Settings::default(), None)),
        Err(cause) => Err(unreadable(nix::errno::Errno::from_raw(cause.raw_os_error().unwrap_or(libc::EIO)).desc())),
        Ok(_) if bytes.len() as u64 > LARGEST => Err(unreadable("it is larger than 64 KiB")),
        Ok(file) => Ok((Settings { modified: file.modified().ok(), ..parse(&decode(&bytes), path)? }, stamp(&file))),
    }
}

/// Windows marks what it saves as UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&units.as_chunks().0.iter().copied().map(unit).collect::<Vec<u16>>())
    };
    match bytes {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    }
}

fn parse(text: &str, path: &Path) -> Result<Settings> {
    let line_at = |offset: usize| text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
    let invalid = |offset: usize, why: &str| {
        let line = line_at(offset);
        let content = text.lines().nth(line - 1).unwrap_or_default().trim();
        Error::failed(format!("{}, line {line}: {}", shown(path), escape(why, 300)))
            .hint(format!("correct this line: {}", escape(content, 200)))
    };
    let table =
        DeTable::parse(text).map_err(|cause| invalid(cause.span().map_or(0, |it| it.start), cause.message()))?;
    let mut settings = Settings { path: Some(path.to_owned()), ..Settings::default() };
    for (key, value) in table.get_ref() {
        match settings.set(key.get_ref(), value.get_ref()) {
            Ok(true) => {}
            Ok(false) => settings.unknown.push((key.get_ref().to_string(), line_at(key.span().start))),
            Err(why) => return Err(invalid(value.span().start, &format!("invalid {}: {why}", key.get_ref()))),
        }
    }
    settings.unknown.sort_by_key(|&(_, line)| line);
    Ok(settings)
}

impl Settings {
    /// The file's name, for messages.
    pub fn source(&self) -> String {
        shown(self.path.as_deref().unwrap_or(Path::new(DEFAULT_PATH)))
    }

    /// `name` is a process's, as the kernel has cut it short.
    pub fn ignores(&self, name: &str) -> bool {
        let cut =
            |program: &String| program.rsplit('/').next().unwrap_or_default().bytes().take(PROCESS_NAME).collect();
        self.ignore.iter().map(cut).any(|program: Vec<u8>| String::from_utf8_lossy(&program) == name)
    }

    /// Returns whether the key is known.
    fn set(&mut self, key: &str, value: &DeValue<'_>) -> std::result::Result<bool, String> {
        match key {
            "exclude" => {
                let list = words(value)?.join(" ");
                self.exclude = if list.trim().is_empty() { Vec::new() } else { values::list(&list)?.0 };
            }
            "quota" => self.quota = Some(values::at_least_one(&word(value)?)?),
            "max-time" => self.max_time = Some(values::positive_duration(&word(value)?)?),
            "ignore" => self.ignore = words(value)?,
            "dir" => self.dir = Some(folder(word(value)?)?),
            "notice" => self.notice = Some(word(value)?.trim().replace("\r\n", "\n")).filter(|it| !it.is_empty()),
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// As it would be typed after an option, so a number needs no quotes.
fn word(value: &DeValue<'_>) -> std::result::Result<String, String> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        other => Err(format!("write a number, or text in quotes; this is of type {}", other.type_str())),
    }
}

fn words(value: &DeValue<'_>) -> std::result::Result<Vec<String>, String> {
    match value {
        DeValue::Array(items) => items.iter().map(|item| word(item.get_ref())).collect(),
        single => Ok(vec![word(single)?]),
    }
}

fn folder(path: String) -> std::result::Result<PathBuf, String> {
    match path {
        _ if path.contains(char::REPLACEMENT_CHARACTER) => Err("save the file as UTF-8".to_owned()),
        _ if !path.starts_with('/') => Err("write a path that begins with /".to_owned()),
        _ => Ok(path.into()),
    }
}
