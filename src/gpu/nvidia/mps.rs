//! Signs of the Multi-Process Service, which renumbers GPUs and lets exclusive ones be shared.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use nvml_wrapper::Nvml;

use crate::sys::process::{self, in_pid_namespace};
use crate::sys::startup::variable;

/// Both the daemon's and the server's name, cut to the kernel's 15 bytes.
const NAME: &str = "nvidia-cuda-mps";

/// Whether a CUDA program started from here would find a daemon.
pub fn daemon_is_running() -> bool {
    let folder = variable("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".to_owned());
    if std::fs::symlink_metadata(format!("{folder}/control")).is_err() {
        return false;
    }
    let mut pid = String::new();
    let _ = std::fs::File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(format!("{folder}/nvidia-cuda-mps-control.pid"))
        .and_then(|file| file.take(16).read_to_string(&mut pid));
    // A crashed daemon leaves its files behind. From inside a container that cannot be checked.
    in_pid_namespace() || pid.trim().parse().is_ok_and(|pid| process::Identity::of(pid).is_alive())
}

pub fn is_server(nvml: &Nvml, pid: u32) -> bool {
    match process::name(pid) {
        Some(name) => name == NAME,
        None => nvml.sys_process_name(pid, 256).is_ok_and(|path| path.ends_with("nvidia-cuda-mps-server")),
    }
}
