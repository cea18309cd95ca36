//! What is particular to NVIDIA's driver.

mod mps;
pub mod nvml;
mod preload;
mod raw;
