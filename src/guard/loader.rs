//! The variables that get the library into a job's CUDA processes.

use std::ffi::OsString;
use std::path::Path;

use itertools::Itertools;

use super::wire::{self, MOST_KEEPERS, SEPARATOR};
use crate::grant::Id;
use crate::sys::startup::{set_variable, variable};

/// CUDA's own loader, which touches no other process.
const INJECTION: &str = "CUDA_INJECTION64_PATH";
const PRELOAD: &str = "LD_PRELOAD";
/// These need `INJECTION` for themselves.
const PROFILERS: [&str; 6] = ["ncu", "nv-nsight-cu-cli", "nsys", "nvprof", "compute-sanitizer", "cuda-gdb"];

pub const KEEPERS: &str = match wire::VARIABLE.to_str() {
    Ok(name) => name,
    Err(_) => panic!("the name is ASCII"),
};

/// Whether a guarded job around us has so many keepers already that the library would leave one out.
pub fn is_nested_too_deeply() -> bool {
    variable(KEEPERS).is_some_and(|list| list.matches(SEPARATOR).count() >= MOST_KEEPERS)
}

/// For `command`, on top of our own environment. The library of a guarded job around us makes way for `library`,
/// which asks that job's keepers too. An `INJECTION` that would be in a profiler's way is unset at once.
pub fn variables(library: &str, claim: Id, command: &[OsString]) -> Vec<(&'static str, String)> {
    let outer = variable(KEEPERS).unwrap_or_default();
    let (outer_claims, outer_library) = outer.rsplit_once(SEPARATOR).unzip();
    let keepers = [Some(&*claim.to_string()), outer_claims, Some(library)].into_iter().flatten().join(",");
    let inherited = variable(PRELOAD).unwrap_or_default();
    let preloaded: Vec<&str> = inherited.split([' ', ':']).filter(|path| !path.is_empty()).collect();
    let injection = std::env::var_os(INJECTION);
    let is_injection_ours = injection.is_some() && injection.as_deref() == outer_library.map(AsRef::as_ref);
    let is_taken = injection.is_some() && !is_injection_ours;
    let mut variables = vec![(KEEPERS, keepers)];
    if is_taken || names_profiler(command) || outer_library.is_some_and(|outer| preloaded.contains(&outer)) {
        let others = preloaded.into_iter().filter(|&path| Some(path) != outer_library);
        variables.push((PRELOAD, others.chain([library]).join(":")));
        if is_injection_ours || variable(INJECTION).is_none() {
            set_variable(INJECTION, None);
        }
    } else {
        variables.push((INJECTION, library.to_owned()));
    }
    variables
}

/// For a process of our own, whatever its environment.
pub fn injected(library: &str, claim: Id) -> Vec<(&'static str, String)> {
    vec![(KEEPERS, format!("{claim}{SEPARATOR}{library}")), (INJECTION, library.to_owned())]
}

/// Also inside the script of `sh -c`. A wrong guess costs nothing but the other way in.
fn names_profiler(command: &[OsString]) -> bool {
    let is_profiler =
        |word: &str| Path::new(word).file_name().is_some_and(|name| PROFILERS.iter().any(|it| name == *it));
    command
        .iter()
        .any(|argument| argument.to_string_lossy().split([' ', '\t', '\n', ';', '&', '|', '(']).any(is_profiler))
}
