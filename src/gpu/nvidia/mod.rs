//! What is particular to NVIDIA's driver.

pub mod mps;
pub mod nvml;
mod preload;
mod raw;
