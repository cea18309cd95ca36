//! A module for each promise, tested through the real binary on the simulated driver.

mod support;
