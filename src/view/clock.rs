//! A moment that lies ahead, as the clock will show it.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use crate::units::Moment;

/// For instance `about 14:30`.
pub fn about(moment: Moment) -> String {
    let now = Timestamp::now().to_zoned_datetime(TimeZone::system());
    about_from(&now, SignedDuration::try_from(moment - Moment::now()).unwrap_or(SignedDuration::MAX))
}

/// To the nearest minute, and with the day where it is not today.
fn about_from(now: &ZonedDateTime, ahead: SignedDuration) -> String {
    let then = now.saturating_add(ahead.saturating_add(SignedDuration::from_secs(30)));
    let form = match then.date().duration_since(now.date()).as_hours() / 24 {
        ..=0 => "%H:%M",
        1 => "%H:%M tomorrow",
        2..7 => "%H:%M on %A",
        _ => "%H:%M on %-d %B",
    };
    format!("about {}", then.strftime(form))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_day_is_named_unless_it_is_today_and_the_clocks_may_change_meanwhile() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let friday = jiff::civil::date(2026, 3, 27).at(14, 0, 0, 0).to_zoned_datetime(zone).unwrap();
        let after = |seconds| about_from(&friday, SignedDuration::from_secs(seconds));
        assert_eq!([1790, 1829].map(after), ["about 14:30"; 2]);
        assert_eq!(after(10 * 3600 - 10), "about 00:00 tomorrow");
        assert_eq!(after(2 * 86400), "about 15:00 on Sunday");
        assert_eq!(after(7 * 86400), "about 15:00 on 3 April");
    }
}
