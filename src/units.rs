//! Amounts of memory and points in time.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, Sub};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Mebibytes. Arithmetic saturates, because amounts come from other users' records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Mib(pub u64);

impl Mib {
    pub const ZERO: Self = Self(0);
    pub const GIB: Self = Self(1024);

    pub fn from_bytes(bytes: u64) -> Self {
        Self(bytes >> 20)
    }

    /// Rounded up, where `from_bytes` rounds down.
    pub fn covering(bytes: u64) -> Self {
        Self(bytes.div_ceil(1 << 20))
    }

    pub fn bytes(self) -> u64 {
        self.0.saturating_mul(1 << 20)
    }

    pub fn share_of(self, whole: Self) -> f64 {
        self.0 as f64 / whole.0.max(1) as f64
    }
}

impl Add for Mib {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Mib {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Mib {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

/// Rounds down, so that a size which gpurun says is there can be asked for.
impl fmt::Display for Mib {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0 / 1024, self.0 % 1024 * 10 / 1024) {
            (0, _) => write!(f, "{} MiB", self.0),
            (whole, 0) => write!(f, "{whole} GiB"),
            (whole, tenths) => write!(f, "{whole}.{tenths} GiB"),
        }
    }
}

/// Nanoseconds since boot: the same for every process, and untouched by changes of the date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    pub const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        let since_boot = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME");
        Self(0) + Duration::from(since_boot)
    }

    pub fn after(span: Duration) -> Self {
        Self::now() + span
    }

    pub fn has_passed(self) -> bool {
        self <= Self::now()
    }

    pub fn abs_diff(self, other: Self) -> Duration {
        self.max(other) - self.min(other)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Sub for Moment {
    type Output = Duration;
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A span in its two largest units, spelled as the options take it.
pub fn format_duration(span: Duration) -> String {
    let pair = |large: u64, unit: char, small: u64, subunit: char| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit}{small:02}{subunit}"),
    };
    match span.as_secs() {
        0 if span.as_millis() > 0 => format!("{}ms", span.as_millis()),
        s @ 0..60 => format!("{s}s"),
        s @ 60..3600 => pair(s / 60, 'm', s % 60, 's'),
        s @ 3600..86400 => pair(s / 3600, 'h', s % 3600 / 60, 'm'),
        s => pair(s / 86400, 'd', s % 86400 / 3600, 'h'),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_never_shown_larger_than_they_are() {
        assert_eq!(Mib(1023).to_string(), "1023 MiB");
        assert_eq!(Mib(10240).to_string(), "10 GiB");
        assert_eq!(Mib(81079).to_string(), "79.1 GiB");
    }

    #[test]
    fn spans_show_their_two_largest_units() {
        let spelled = [200, 59_000, 65_000, 3_600_000, 93_600_000].map(|ms| format_duration(Duration::from_millis(ms)));
        assert_eq!(spelled, ["200ms", "59s", "1m05s", "1h", "1d02h"]);
    }
}
