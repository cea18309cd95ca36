//! A line for each group of waiters.

use std::collections::HashMap;

use itertools::Itertools;

use super::canvas::{BOLD, Canvas, DIM, Line, PLAIN, widest};
use super::words::{age, start_and, stem};
use crate::sys::user::our_uid;
use crate::text::{escape, pad, plural};
use crate::view::overview::WaiterRow;

/// Waiters of one user, in order of turns.
type Group<'a> = Vec<&'a WaiterRow>;

pub struct ShortQueue<'a> {
    /// One for each user and name, in the order of their first turns. A sweep's numbered names count as one.
    by_name: Vec<Group<'a>>,
    waiters: usize,
    canvas: Canvas,
}

fn user(group: &Group<'_>) -> u32 {
    group[0].waiter.ticket.user
}

impl<'a> ShortQueue<'a> {
    pub fn new(queue: &'a [WaiterRow], canvas: Canvas) -> Self {
        let groups =
            queue.iter().into_group_map_by(|row| (row.waiter.ticket.user, stem(row.waiter.record.label.text())));
        let by_name = groups.into_values().sorted_by_key(|group| group[0].place).collect();
        Self { by_name, waiters: queue.len(), canvas }
    }

    /// With a line for each name, and the heading.
    pub fn height(&self) -> usize {
        self.by_name.len() + usize::from(self.waiters > 0)
    }

    /// With a line for each user, and the heading.
    pub fn least_height(&self) -> usize {
        self.by_name.iter().map(user).unique().count() + usize::from(self.waiters > 0)
    }

    /// At most `room` lines, and the number of waiters that they leave out.
    pub fn lines(&self, room: usize) -> (Vec<Line>, usize) {
        if self.waiters == 0 || room == 0 {
            return (Vec::new(), self.waiters);
        }
        let groups = self.groups(room - 1);
        let names = groups.iter().map(name).collect_vec();
        let columns = self.canvas.columns();
        let user_width = widest(groups.iter().map(|group| &group[0].user)).min(columns / 8);
        let name_width = widest(names.iter()).min(columns / 5);
        let count_width = widest(groups.iter().map(|group| group.len().to_string())) + 1;
        let longest = groups.iter().map(|group| age(group.iter().map(|row| row.waited).max().unwrap_or_default()));
        let longest = longest.collect_vec();
        let age_width = widest(longest.iter());
        let mut spare = room - 1 - groups.len();
        let mut lines = vec![vec![
            (BOLD, format!("Queue: {}", plural(self.waiters, "waiter"))),
            (DIM, ", with each group's longest wait and why its first waits".to_owned()),
        ]];
        for (group, name, longest) in itertools::izip!(&groups, &names, &longest) {
            let count = if group.len() > 1 { format!("×{}", group.len()) } else { String::new() };
            let (user, name) = (pad(&group[0].user, user_width), pad(name, name_width));
            let who = (PLAIN, format!("  {user} {name} {count:>count_width$} {longest:>age_width$}  "));
            let reason = start_and(group[0], &group[0].reason);
            let whole = self.canvas.continued(vec![who.clone()], "", DIM, &reason);
            match spare.checked_sub(whole.len() - 1) {
                Some(left) => {
                    spare = left;
                    lines.extend(whole);
                }
                None => lines.push(vec![who, (DIM, reason)]),
            }
        }
        (lines, self.waiters - groups.iter().map(Vec::len).sum::<usize>())
    }

    /// At most `room`. Every user gets a line before any gets a second, and a user's last line takes all their rest.
    fn groups(&self, room: usize) -> Vec<Group<'a>> {
        let mut seen: HashMap<u32, usize> = HashMap::new();
        let ranked = self.by_name.iter().map(|group| {
            let rank = *seen.entry(user(group)).and_modify(|rank| *rank += 1).or_default();
            ((rank, user(group) != our_uid()), group)
        });
        let mut groups: Vec<Group<'a>> = Vec::new();
        for (_, group) in ranked.sorted_by_key(|&(rank, _)| rank) {
            if groups.len() < room {
                groups.push(group.clone());
            } else if let Some(last) = groups.iter_mut().rfind(|other| user(other) == user(group)) {
                last.extend(group);
            }
        }
        groups.sort_by_key(|group| group[0].place);
        groups
    }
}

fn name(group: &Group<'_>) -> String {
    let names = group.iter().map(|row| row.waiter.record.label.text()).unique().collect_vec();
    match names.iter().map(|name| stem(name)).all_equal_value() {
        _ if names.len() == 1 => group[0].name.clone(),
        Ok(stem) if !stem.is_empty() => format!("{}*", escape(stem, 64)),
        _ => format!("({} names)", names.len()),
    }
}
