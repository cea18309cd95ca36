//! Which GPUs can go to one job, where CUDA does not show a process every set of MIG slices.

use std::collections::HashSet;

use crate::gpu::ids::is_shown_alone;
use crate::gpu::{Gpu, Snapshot};
use crate::request::Request;

/// Leaves of the `ranked` those that go together, and prefers the earlier.
pub fn keep_compatible<'a, T>(
    ranked: &mut Vec<T>,
    gpu: impl Fn(&T) -> &'a Gpu,
    request: &Request,
    snapshot: &Snapshot,
) {
    if !request.gives_a_process_several() {
        return;
    }
    let is_alone = |item: &T| is_shown_alone(gpu(item), snapshot);
    let (least, _) = request.count.bounds(0);
    if least > 1 || ranked.iter().filter(|item| !is_alone(item)).count() > 1 {
        ranked.retain(|item| !is_alone(item));
    } else {
        ranked.truncate(1);
    }
    let mut taken = HashSet::new();
    ranked.retain(|item| gpu(item).memory.instance.is_none_or(|instance| taken.insert((gpu(item).index, instance))));
}
