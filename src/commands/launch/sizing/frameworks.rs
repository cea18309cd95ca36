//! The frameworks that take a share of whatever card they see.

use std::ffi::OsString;

use crate::commands::environment::Variables;
use crate::sys::startup::variable;

/// Each switch, the value that has memory taken only as it is needed, and the values that do not.
const SWITCHES: [(&str, &str, [&str; 2]); 2] =
    [("XLA_PYTHON_CLIENT_PREALLOCATE", "false", ["true", "1"]), ("TF_FORCE_GPU_ALLOW_GROWTH", "true", ["false", "0"])];
/// Programs and modules that have no such switch.
const SERVERS: [&str; 3] = ["vllm", "sglang", "text-generation-launcher"];

/// A setting of the user's own wins.
pub fn stop_preallocation(variables: &mut Variables) {
    let unset = SWITCHES.into_iter().filter(|(name, ..)| variable(name).is_none());
    variables.0.extend(unset.map(|(name, value, _)| (name, value.to_owned())));
}

/// Why a job is known to take a share, before it has run. `program` is the one behind its wrappers.
pub fn takes_share(program: &str, command: &[OsString]) -> Option<String> {
    let server = SERVERS.into_iter().find(|&server| program.split('.').next() == Some(server));
    let setting = SWITCHES.into_iter().find_map(|(name, _, greedy)| {
        let typed = command.iter().find_map(|word| word.to_str()?.strip_prefix(name)?.strip_prefix('='));
        let value = typed.map(str::to_owned).or_else(|| variable(name))?.to_lowercase();
        greedy.contains(&&*value).then(|| format!("with {name}={value} it"))
    });
    server.map(str::to_owned).or(setting).map(|who| format!("{who} takes a share of whatever card it sees"))
}
