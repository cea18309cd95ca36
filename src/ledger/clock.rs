//! Makes sense of the times in records from another time namespace.

use std::sync::OnceLock;

use super::format::ClaimRecord;
use crate::units::Moment;

/// By how many nanoseconds our time namespace is ahead of the machine's `CLOCK_BOOTTIME`.
pub fn offset() -> i64 {
    static OFFSET: OnceLock<i64> = OnceLock::new();
    let read = || {
        let text = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
        // The first kernels that have the file give the clock's number.
        let line = text.lines().find(|line| line.starts_with("boottime") || line.starts_with('7'))?;
        let mut numbers = line.split_whitespace().skip(1).map(|number| number.parse::<i64>().ok());
        numbers.next()??.checked_mul(1_000_000_000)?.checked_add(numbers.next()??)
    };
    *OFFSET.get_or_init(|| read().unwrap_or(0))
}

/// With the claim's end as our clock shows it.
pub fn localised(mut record: ClaimRecord) -> ClaimRecord {
    if let (Some(until), Some(theirs)) = (record.until, record.clock_offset) {
        record.until = Some(Moment(until.0.saturating_add_signed(offset().saturating_sub(theirs))));
    }
    record
}
