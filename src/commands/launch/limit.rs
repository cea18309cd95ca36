//! `--limit`: the variables that keep frameworks' allocators within the promise.

use crate::commands::environment::{MEMORY_FRACTION, MEMORY_MIB, Variables, fraction};
use crate::sys::startup::variable;
use crate::units::Mib;
use crate::view::reporter::Reporter;

/// Left for the CUDA context and libraries' own memory, which no allocator counts.
const OUTSIDE_ALLOCATOR: Mib = Mib::GIB;

const JAX: &str = "XLA_PYTHON_CLIENT_MEM_FRACTION";
/// JAX refuses to start if this and the older name are both set.
const JAX_NEWER: &str = "XLA_CLIENT_MEM_FRACTION";
const CUPY: &str = "CUPY_GPU_MEMORY_LIMIT";
/// PyTorch 2.10 caps itself by this, and older versions pass over it.
const TORCH: &str = "PYTORCH_ALLOC_CONF";
/// Overrides `TORCH`, even when empty. The key must never go here: before 2.10 it is a fatal error.
const TORCH_CUDA: &str = "PYTORCH_CUDA_ALLOC_CONF";
const TORCH_KEY: &str = "per_process_memory_fraction";
/// TensorFlow has no variable for a cap, only this one against taking everything at once.
const TENSORFLOW: &str = "TF_FORCE_GPU_ALLOW_GROWTH";

struct Cap {
    bytes: String,
    fraction: String,
}

impl Cap {
    fn within(promise_mib: &str, promise_fraction: &str) -> Option<Self> {
        let (promise, share): (Mib, f64) = (Mib(promise_mib.parse().ok()?), promise_fraction.parse().ok()?);
        let cap = (promise - OUTSIDE_ALLOCATOR).max(Mib(promise.0.div_ceil(4)));
        Some(Self { bytes: cap.bytes().to_string(), fraction: fraction((share * cap.share_of(promise)).max(1e-4)) })
    }

    fn torch_option(&self) -> String {
        format!("{TORCH_KEY}:{}", self.fraction)
    }
}

pub fn add(variables: &mut Variables, reporter: &Reporter) {
    let Some(cap) =
        variables.get(MEMORY_MIB).zip(variables.get(MEMORY_FRACTION)).and_then(|(mib, share)| Cap::within(mib, share))
    else {
        return;
    };
    // What an enclosing `gpurun --limit` set is not the user's own setting.
    let outer = variable(MEMORY_MIB).zip(variable(MEMORY_FRACTION)).and_then(|(mib, share)| Cap::within(&mib, &share));
    let is_users = |name: &str, ours: Option<&String>| variable(name).is_some_and(|value| Some(&value) != ours);

    if !is_users(JAX, outer.as_ref().map(|outer| &outer.fraction)) && !is_users(JAX_NEWER, None) {
        variables.0.push((JAX, cap.fraction.clone()));
    }
    if !is_users(CUPY, outer.as_ref().map(|outer| &outer.bytes)) {
        variables.0.push((CUPY, cap.bytes.clone()));
    }
    if !is_users(TENSORFLOW, None) {
        variables.0.push((TENSORFLOW, "true".to_owned()));
    }
    let inherited = variable(TORCH).unwrap_or_default();
    let outer_option = outer.map(|outer| outer.torch_option()).unwrap_or_default();
    let mut options: Vec<&str> =
        inherited.split(',').filter(|option| !option.is_empty() && *option != outer_option).collect();
    let option = cap.torch_option();
    match std::env::var_os(TORCH_CUDA) {
        Some(own) if own.to_string_lossy().contains(TORCH_KEY) => {}
        Some(_) => {
            reporter.warn(&format!("--limit cannot cap PyTorch while {TORCH_CUDA} is set; move its options to {TORCH}"))
        }
        None if options.iter().any(|option| option.contains(TORCH_KEY)) => {}
        None => {
            options.push(&option);
            variables.0.push((TORCH, options.join(",")));
        }
    }
}
