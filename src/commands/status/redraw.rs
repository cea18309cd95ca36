//! A page of `--watch`, drawn over the last one so that nothing flickers and no screen needs restoring.

use unicode_width::UnicodeWidthStr;

use crate::text::{clip, plural};

pub fn over_last(page: &str, (columns, rows): (usize, usize)) -> String {
    let (columns, room) = (columns.max(1), rows.saturating_sub(1));
    let height = |line: &str| width(line).div_ceil(columns).max(1);
    let is_cut = page.lines().map(height).sum::<usize>() > room;
    let mut left = room.saturating_sub(is_cut.into());
    let mut drawn = "\x1b[H".to_owned();
    for (position, line) in page.lines().enumerate() {
        let Some(rest) = left.checked_sub(height(line)) else {
            let more = plural(page.lines().count() - position, "more line");
            drawn += &format!("\x1b[K{}\n", clip(&format!("Left out: {more}. See it without --watch."), columns));
            break;
        };
        // Erasing at the end of a full row would take its last character.
        drawn += &format!("\x1b[K{line}{}\n", if width(line).is_multiple_of(columns) { "" } else { "\x1b[K" });
        left = rest;
    }
    drawn + "\x1b[J"
}

/// Without the codes for colours, each of which ends in `m`.
fn width(line: &str) -> usize {
    let mut parts = line.split('\x1b');
    let first = parts.next().map_or(0, UnicodeWidthStr::width);
    first + parts.filter_map(|part| part.split_once('m')).map(|(_, text)| text.width()).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_wraps_counts_for_each_row_and_its_colours_for_none() {
        let page = |length: usize| format!("\x1b[1m{}\x1b[0m\nb\nc\n", "a".repeat(length));
        assert!(over_last(&page(50), (50, 4)).contains("\x1b[Kc"));
        assert!(over_last(&page(51), (50, 4)).contains("Left out: 2 more lines."));
    }
}
