//! What people type out of habit gets the command that they meant.

use crate::support::Host;

#[test]
fn another_tools_option_gets_the_corrected_command() {
    let host = Host::with_gpus(["24G:A100", "24G:A100"]).instant();
    let cases = [
        ("--mem 10G", "-m 10G"),
        ("-q --vram=10G", "-q -m 10G"),
        ("-g 2", "-n 2"),
        ("-G2", "-n 2"),
        ("--gres=gpu:2", "-n 2"),
        ("--gres gpu:a100:2", "--model a100 -n 2"),
        ("--gres gpu", "-n 1"),
        ("--gpu 0", "--only 0"),
        ("--gpu 0,1", "--only 0,1"),
        ("--gpus device=1", "--only 1"),
        (r#"--gpus='"device=0,1"'"#, "--only 0,1"),
        ("--device cuda:1", "--only 1"),
        ("--time 2h", "--max-time 2h"),
        ("--time=90", "--max-time 90m"),
        ("-J 'my run'", "--name 'my run'"),
        ("-C 'a100|h100'", "--model 'a100,h100'"),
        ("--immediate", "--no-wait"),
    ];
    for (typed, meant) in cases {
        let right = format!("gpurun {meant} echo 'it'\\''s fine'");
        host.run(&format!("gpurun {typed} echo \"it's fine\"")).fails(125, &format!("hint: write: {right}\n"));
        host.run(&right).succeeds().prints("it's fine");
    }
    host.run("gpurun --gpu 1 true").fails(125, "for that GPU: gpurun --only 1 true; for that many: gpurun -n 1 true");
    host.run("gpurun pick --mem 10G").fails(125, "write: gpurun pick -m 10G");
    host.run("gpurun --mem").fails(125, "--mem");
    assert!(!host.run("gpurun --mem \"$(printf '\\033[2J')\" true").fails(125, "write:").stderr.contains('\x1b'));
}

#[test]
fn another_tools_subcommand_gets_the_right_hint() {
    let host = Host::with_gpus(["24G"]).instant();
    for (word, meant) in [("queue", "gpurun status"), ("help", "gpurun --help"), ("scancel 12", "gpurun --cancel JOB")]
    {
        host.run(&format!("exec=$(command -v gpurun); PATH=/none $exec {word}")).fails(127, meant);
    }
}

#[test]
fn a_program_of_such_a_name_still_runs_and_has_the_hint_if_it_waits() {
    let host = Host::with_gpus(["24G"]).instant();
    host.script("cancel", "#!/bin/sh\necho ran\n");
    assert!(!host.run("PATH=.:$PATH gpurun cancel").succeeds().prints("ran").stderr.contains("hint"));
    let first = host.launch("").until_running();
    let second = host.start("PATH=.:$PATH gpurun cancel").until_says("gpurun --cancel JOB ends a job");
    first.kill();
    second.finish().succeeds().prints("ran");
}

#[test]
fn an_option_after_the_command_gets_one_hint_if_the_launch_waits() {
    let host = Host::with_gpus(["24G"]).instant();
    let hints = |command: &str| {
        let first = host.launch("").until_running();
        let waiter = host.start(&format!("gpurun {command}")).until_queued();
        first.finish();
        waiter.finish().succeeds().stderr.matches("options go first").count()
    };
    assert_eq!(["echo --min-free 10G", "echo x -m 10G", "echo --hold=until-exit"].map(hints), [1; 3]);
    assert_eq!(["echo -m pkg.train", "echo -m 1000 --gpus 2", "env gpurun --min-free 1G true"].map(hints), [0; 3]);
}

#[test]
fn a_value_without_its_equals_sign_gets_the_right_form() {
    let host = Host::with_gpus(["24G"]).instant();
    host.run("gpurun --hold until-exit true").fails(127, "--hold=until-exit");
    host.run("gpurun -m 1G --limit hard true").fails(127, "--limit=hard");
}
