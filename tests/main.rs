//! A module for each promise, tested through the real binary on the simulated driver.

mod chaos;
mod choosing;
mod claims;
mod completions;
mod formats;
mod helpers;
mod hold;
mod layers;
mod ledger;
mod limit;
mod machines;
mod masks;
mod nesting;
mod pick;
mod progress;
mod ranks;
mod recipes;
mod refusals;
mod reservation;
mod status;
mod support;
mod transparency;
mod turns;
mod versions;
mod waiting;
mod warnings;
