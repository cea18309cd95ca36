//! The documented examples run. A stand-in plays Python.

use crate::support::{Host, skip};

fn host() -> Host {
    let host = Host::with_gpus(["24G"; 2]).instant();
    host.script("python", "#!/bin/sh\ngpusim job use=10G sleep=20 && echo \"ran $*\"\n");
    host.script("torchrun", "#!/bin/sh\necho \"ran $*\"; gpusim job devices\n");
    host
}

fn run(host: &Host, wrapper: &str, example: &str) -> String {
    host.run(&format!("PATH=$PWD:$PATH HOME=$PWD {wrapper} '{}'/docs/examples/{example}", env!("CARGO_MANIFEST_DIR")))
        .succeeds()
        .stdout
}

#[test]
fn torchrun_gets_as_many_ranks_as_gpus_and_a_port_of_its_own() {
    assert_eq!(run(&host(), "", "torchrun.sh train.py"), "ran --standalone --nproc-per-node 2 train.py\nsees 0 1.\n");
}

#[test]
fn a_sweep_runs_through_xargs() {
    assert_eq!(run(&host(), "", "sweep-xargs.sh").matches("ran train.py --lr 0.").count(), 5);
}

#[test]
fn a_sweep_runs_through_gnu_parallel() {
    if !host().run("parallel --version").stdout.contains("GNU") {
        return skip("GNU parallel");
    }
    assert_eq!(run(&host(), "", "sweep-parallel.sh").matches(" --seed ").count(), 6);
}

#[test]
fn a_script_keeps_one_claim_for_all_its_steps() {
    let host = host();
    host.sim("set instant=0 context_ms=700");
    assert_eq!(run(&host, "gpurun --min-free 20G --hold=between-steps", "pipeline.sh").lines().count(), 4);
    assert_eq!(crate::hold::most_held(&host, 0), 20480);
}

#[test]
fn the_demo_runs_all_its_jobs() {
    let host = host();
    let demo =
        host.run(&format!("GPURUN_BIN='{}' '{}'/tests/demo.sh", host.binary.display(), env!("CARGO_MANIFEST_DIR")));
    assert_eq!(demo.succeeds().prints("GPU 3  Simulated GPU").stdout.matches(" finished\n").count(), 6);
}
