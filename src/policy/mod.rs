//! Which GPU, whose turn, and why not. Pure: no clock, file or driver.

pub mod card;
mod choose;
pub mod fit;
mod input;
pub mod never;
pub mod order;
mod plan;
#[cfg(test)]
mod simulation;
mod verdict;

pub use self::input::PolicyInput;
pub use self::plan::plan;
pub use self::verdict::{Decision, Obstacle, Placement, Reason, Verdict, Who, verdict_for};
