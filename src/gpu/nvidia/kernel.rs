//! The kernels under which the driver's lists of processes are not what they seem.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kernel {
    Linux,
    /// The driver sees one process, the sandbox. It lists that for all of them, as PID 1.
    Gvisor,
    /// Windows has the card too, and its programs are never listed.
    Wsl,
}

/// The build date that every version of gVisor gives.
const GVISOR: &str = "Sun Jan 10 15:06:54 PST 2016";

impl Kernel {
    /// The others always show a PID namespace, so outside one nothing need be read.
    pub fn detect(in_pid_namespace: bool) -> Self {
        match in_pid_namespace.then(|| std::fs::read_to_string("/proc/version").unwrap_or_default()) {
            Some(version) if version.contains(GVISOR) => Self::Gvisor,
            Some(version) if version.contains("microsoft-standard") => Self::Wsl,
            _ => Self::Linux,
        }
    }
}
