//! `--limit` caps frameworks within the promise, and never breaks one or overrules the user.

use crate::support::Host;

const SHOW: &str = "sh -c 'env | grep -E \"^(XLA|CUPY|PYTORCH|TF)_\" | sort'";

fn variables(before: &str) -> String {
    Host::with_gpus(["20G"]).instant().run(&format!("{before} {SHOW}")).succeeds().stdout
}

#[test]
fn the_caps_leave_a_gib_of_the_promise_for_the_context() {
    let expected = "CUPY_GPU_MEMORY_LIMIT=9663676416\nPYTORCH_ALLOC_CONF=per_process_memory_fraction:0.4500\n\
        TF_FORCE_GPU_ALLOW_GROWTH=true\nXLA_PYTHON_CLIENT_MEM_FRACTION=0.4500\n";
    assert_eq!(variables("gpurun --limit -m 10G"), expected);
    assert_eq!(variables("gpurun -m 10G"), "");
}

#[test]
fn a_setting_of_the_users_own_wins() {
    let own = "CUPY_GPU_MEMORY_LIMIT=5% PYTORCH_ALLOC_CONF=per_process_memory_fraction:0.9 TF_FORCE_GPU_ALLOW_GROWTH=false XLA_CLIENT_MEM_FRACTION=.9";
    assert_eq!(variables(&format!("{own} gpurun --limit -m 10G")), own.replace(' ', "\n") + "\n");
}

#[test]
fn other_pytorch_options_are_kept_and_the_variable_that_old_versions_read_is_never_touched() {
    let shown = variables("PYTORCH_ALLOC_CONF=expandable_segments:True gpurun --limit -m 10G");
    assert!(shown.contains("=expandable_segments:True,per_process_memory_fraction:0.4500\n"), "{shown}");
    let outcome = Host::with_gpus(["20G"])
        .run(&format!("PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64 gpurun --limit -m 10G {SHOW}"));
    outcome.prints("PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64\nTF_").says("cannot cap PyTorch");
}

#[test]
fn a_step_gets_its_own_cap_and_not_its_parents() {
    assert_eq!(variables("gpurun --limit -m 10G gpurun --limit -m 5G"), variables("gpurun --limit -m 5G"));
}
