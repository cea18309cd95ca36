//! What is particular to NVIDIA's driver.

mod kernel;
mod memory;
pub mod mps;
pub mod nvml;
mod preload;
mod raw;
