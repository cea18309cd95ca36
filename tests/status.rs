//! `status` and `doctor` show what is so.

use serde_json::json;

use crate::support::{Host, Job, Terminal, until};

fn busy_host() -> (Host, Vec<Job>) {
    let host = Host::with_gpus(["24G:NVIDIA A10", "24G:NVIDIA A10"]).instant();
    host.sim("set 0 load=87 ghost=100");
    let jobs = vec![
        host.start("gpurun --only 0 -m 10G --name tuning gpusim job use=6G say=running wait").until_running(),
        host.start("gpurun --only 0 -m 1G --name greedy gpusim job use=2G say=running wait").until_running(),
        host.stranger(0, "name=notebook context"),
        host.launch("-n 2 --name pretrain").until_queued(),
    ];
    (host, jobs)
}

#[test]
fn json_has_the_documented_fields_and_its_memory_adds_up() {
    let (host, jobs) = busy_host();
    let status = host.status();
    let gpu = &status["gpus"][0];
    let fields = ["index", "total_mib", "reserved_mib", "free_mib", "unattributed_mib", "available_mib", "utilization"];
    assert_eq!(fields.map(|field| gpu[field].as_u64().unwrap()), [0, 24576, 480, 15278, 124, 11174, 87]);
    assert_eq!(
        (&status["version"], &gpu["uuid"], &gpu["name"]),
        (&json!(1), &json!(host.uuid(0)), &json!("NVIDIA A10"))
    );
    let used: u64 =
        gpu["processes"].as_array().unwrap().iter().map(|process| process["used_mib"].as_u64().unwrap()).sum();
    assert_eq!(480 + used + 124 + 15278, 24576);

    let (claim, waiter) = (&status["claims"][0], &status["queue"][0]);
    assert_eq!(
        [&claim["pid"], &claim["name"], &claim["gpus"], &claim["memory_mib"]],
        [&json!(jobs[0].pid()), &json!("tuning"), &json!([host.uuid(0)]), &json!(10240)]
    );
    assert_eq!(
        [&waiter["pid"], &waiter["name"], &waiter["user"]],
        [&json!(jobs[3].pid()), &json!("pretrain"), &claim["user"]]
    );
    assert!(claim["id"].is_string() && claim["user"] == gpu["processes"][0]["user"] && waiter["waited_s"].is_u64());
    assert!(jobs[3].stderr().contains(waiter["reason"].as_str().unwrap()));
    assert_eq!(host.available(), [11174, 24096]);
}

#[test]
fn in_a_pipe_it_is_plain_and_says_where_the_memory_went() {
    let (host, _jobs) = busy_host();
    let outcome = (host.run("gpurun status").succeeds())
        .prints("10.9 GiB available  load 87%")
        .prints("24576 MiB = 480 reserved + 8694 processes + 124 unattributed + 15278 free")
        .prints("5.9 GiB  claims 10 GiB")
        .prints("1.9 GiB  over its claim of 1 GiB")
        .prints("518 MiB  no claim, bare context")
        .prints("23.5 GiB available  idle")
        .prints("1 of 2 GPUs ready");
    assert!(outcome.stdout.is_ascii() && !outcome.stdout.contains('\x1b'));
}

#[test]
fn on_a_terminal_it_is_in_colour_unless_told_otherwise_and_fits() {
    let (host, _jobs) = busy_host();
    let shown = |columns: u16, script: &str| {
        let mut terminal = Terminal::run(&host, columns, script);
        assert!(terminal.finish().success());
        std::mem::take(&mut terminal.output)
    };
    assert!(shown(80, "gpurun status").contains("\x1b[31m█"));
    let narrow = shown(60, "NO_COLOR=1 gpurun status").split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(narrow.contains(host.status()["queue"][0]["reason"].as_str().unwrap()), "{narrow}");
    for columns in [20, 80, 200] {
        let plain = shown(columns, "NO_COLOR=1 gpurun status");
        assert!(!plain.contains('\x1b') && plain.lines().all(|line| line.chars().count() <= columns.into()), "{plain}");
    }
}

#[test]
fn a_long_queue_is_cut_on_a_terminal_and_whole_in_a_pipe() {
    let host = Host::with_gpus(["24G"]).instant();
    let _jobs: Vec<Job> = (0..41).map(|_| host.launch("--name sweep")).collect();
    host.until_waiting(40);
    let mut terminal = Terminal::run(&host, 80, "gpurun status");
    terminal.finish();
    assert!(
        terminal.output.contains("40 waiters")
            && terminal.output.contains(" more; ")
            && terminal.output.lines().count() < 24,
        "{}",
        terminal.output
    );
    assert_eq!(host.run("gpurun status").stdout.matches("is claimed by").count(), 40);
}

#[test]
fn watch_follows_changes_until_ctrl_c() {
    let host = Host::with_gpus(["24G"]).instant();
    let mut terminal = Terminal::run(&host, 80, "exec env --default-signal gpurun status --watch");
    terminal.until_shows("idle");
    let lines = host.start("gpurun status --watch --json");
    let _job = host.launch("--name newcomer").until_running();
    terminal.until_shows("newcomer");
    terminal.press("\x03");
    assert!(!terminal.finish().success());
    until("a line of JSON has it", || {
        lines.stdout().lines().any(|line| line.contains("newcomer") && line.starts_with('{'))
    });
}

#[test]
fn doctor_sets_nvmls_free_memory_beside_cudas() {
    let host = Host::with_gpus(["24G"]).instant();
    let outcome = host
        .run("gpurun doctor")
        .succeeds()
        .prints("NVML has 24096 MiB free, CUDA 23570 MiB")
        .prints("took 526 MiB")
        .prints("PyTorch");
    for topic in ["driver", "libcuda", "mask", "SLURM", "container", "ledger"] {
        assert!(outcome.stdout.lines().any(|line| line[4..].trim_start().starts_with(topic)), "{topic}");
    }
}

#[test]
fn doctor_makes_no_context_on_a_gpu_that_is_claimed_or_held() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let _jobs = [host.launch("--only 0").until_running(), host.launch("--only 1 --hold -m 2G").until_running()];
    assert_eq!(host.get("1 free"), 24096 - 2048);
    host.run("gpurun doctor").succeeds().prints("CUDA's figure is missing");
    assert_eq!(host.get("0 contexts") + host.get("1 contexts"), 0);
}

#[test]
fn doctor_fails_exactly_where_a_launch_does_and_says_how_to_mend_it() {
    let host = Host::with_gpus(["24G"]).instant();
    let faults = [
        ("LD_LIBRARY_PATH=$SIM/no-nvml", "FAIL  driver"),
        ("CUDA_VISIBLE_DEVICES=3", "FAIL  mask"),
        ("GPURUN_DIR=/dev/null/ledger", "FAIL  ledger"),
        ("GPURUN_TIMEOUT=soon", "FAIL  defaults"),
        ("LD_LIBRARY_PATH=$SIM/no-cuda:$SIM", "warn  libcuda"),
        ("CUDA_VISIBLE_DEVICES=0,3", "warn  mask"),
    ];
    for (fault, finding) in faults {
        let report = host.run(&format!("{fault} gpurun doctor")).prints(finding).prints("hint: ");
        assert_eq!(report.code, host.run(&format!("{fault} gpurun true")).code, "{fault}");
    }
}

/// Each claim's `strayed_to`, oldest first.
fn strays(host: &Host) -> serde_json::Value {
    host.status()["claims"].as_array().unwrap().iter().map(|claim| claim["strayed_to"].clone()).collect()
}

const ON_GPU_1: &str = "env CUDA_VISIBLE_DEVICES=1 gpusim job use=2G say=running wait";

#[test]
fn a_job_that_picks_another_gpu_itself_is_flagged_on_both() {
    let host = Host::with_gpus(["24G"; 3]).instant();
    let _jobs = [
        host.start(&format!("gpurun --only 0 {ON_GPU_1}")).until_running(),
        host.start("gpurun --only 2 gpusim job use=2G say=running wait").until_running(),
        host.stranger(1, "use=3G"),
    ];
    assert_eq!(strays(&host), json!([[host.uuid(1)], []]));
    let table = host.run("gpurun status").prints(", strayed to GPU 1\n").prints("1.9 GiB  strayed from GPU 0\n").stdout;
    assert_eq!((table.matches("strayed").count(), table.matches("no claim").count()), (2, 1), "{table}");
    let mut narrow = Terminal::run(&host, 60, "gpurun status");
    narrow.finish();
    assert!(narrow.output.contains("strayed to GPU 1"), "{}", narrow.output);
}

#[test]
fn a_step_has_strayed_from_the_claims_inside_the_first_that_has_its_gpu() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let gpu_1 = host.uuid(1);
    for (launches, expected) in [
        ("gpurun --only 0 gpurun", json!([[gpu_1], [gpu_1]])),
        ("gpurun -n 2 gpurun --only 0", json!([[], [gpu_1]])),
        ("gpurun --only 0 env -u GPURUN_CLAIM -u CUDA_VISIBLE_DEVICES gpurun --only 1", json!([[], []])),
    ] {
        let job = host.start(&format!("{launches} {ON_GPU_1}")).until_running();
        assert_eq!(strays(&host), expected, "{launches}");
        job.finish().succeeds();
    }
}

#[test]
fn a_process_on_one_of_its_two_picks_has_not_strayed() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let picks = "gpurun pick --only 1 --pid $$; gpurun pick --only 0 --pid $$";
    let _job = host.start(&format!("sh -ec '{picks}; {ON_GPU_1}'")).until_running();
    assert_eq!(strays(&host), json!([[], []]));
}

#[test]
fn a_keeper_has_not_strayed() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let _reservation = host.start("gpurun hold --only 1 -m 2G --keep-warm");
    until("its keeper is listed", || host.status()["gpus"][1]["processes"][0]["claim"].is_string());
    let keeper = &host.status()["gpus"][1]["processes"][0]["pid"];
    // Puts it under a claim on another GPU, as it is where a job adopts orphans.
    host.run(&format!("gpurun pick --only 0 --pid {keeper}")).succeeds();
    assert_eq!(strays(&host), json!([[], []]));
}
