//! The machine's settings: `/etc/gpurun.toml`, or the file that `GPURUN_CONFIG` names.

use std::time::Duration;

use crate::error::Result;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub max_time: Option<Duration>,
    /// Untrusted text.
    pub notice: Option<String>,
}

/// As the file is now.
pub fn read() -> Result<Settings> {
    Ok(Settings::default())
}
