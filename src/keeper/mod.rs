//! Real GPU memory, held by a keeper process. The only code that touches CUDA.

mod awaited_job;
mod client;
mod cuda;
mod cuda_library;
mod held_gpu;
mod held_memory;
pub mod probe;
mod protocol;
mod reservation;
mod server;

pub use self::client::KeeperHandle;
pub use self::protocol::{HoldPurpose, HoldTarget};
