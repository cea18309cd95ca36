//! The host's memory and processors are promised once, and `-m auto` packs no more than the host can carry.

use serde_json::{Value, json};

use crate::support::{ALICE, BOB, Host, Job, can_unshare, has_strace, is_root, skip, until};

/// Runs a command on one processor, the same for all.
fn on_one(command: &str) -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    format!("taskset -c {} {command}", allowed.trim().split(['-', ',']).next().unwrap())
}

fn idle(host: &Host, options: &str) -> Job {
    host.start(&on_one(&format!("gpurun {options} gpusim job say=running wait")))
}

/// So many hundredths of what is available now, as a size. Nothing takes it, so other tests are not disturbed.
fn of_available(host: &Host, percent: u64) -> String {
    format!("{}M", host.status()["host"]["ram_available_mib"].as_u64().unwrap() * percent / 100)
}

fn reported(host: &Host, job: usize) -> Value {
    let id = host.status()["claims"][job]["id"].as_str().unwrap().to_owned();
    serde_json::from_str::<Value>(&host.read(&format!("ledger/report-{id}"))).unwrap_or_default()["host"].clone()
}

/// `./limited COMMAND` runs in what looks like a container's cgroup of 1 GiB, whose use `set_used` says.
fn with_cgroup() -> Host {
    let host = Host::for_jobs(["24G"]);
    host.run("mkdir cgroup; echo 1073741824 >cgroup/memory.max; echo 150000 100000 >cgroup/cpu.max").succeeds();
    let mount = r#"mount --bind cgroup /sys/fs/cgroup && exec "$@""#;
    host.script("limited", &format!("#!/bin/sh\nexec unshare --mount sh -c '{mount}' sh \"$@\"\n"));
    set_used(&host, 0);
    host
}

fn set_used(host: &Host, mib: u64) {
    host.run(&format!("echo {} >cgroup/next; mv cgroup/next cgroup/memory.current", mib << 20)).succeeds();
}

fn can_limit() -> bool {
    can_unshare() && std::fs::read_to_string("/proc/self/cgroup").unwrap().contains("0::")
}

#[test]
fn memory_is_promised_once_and_a_launch_that_names_none_is_not_concerned() {
    let host = Host::for_jobs(["24G"]);
    let size = of_available(&host, 60);
    let first = host.launch(&format!("-m 1G --ram {size}")).until_running().until_says(" of RAM");
    assert_eq!(format!("{}M", host.status()["claims"][0]["ram_mib"]), size);
    let second = host.launch(&format!("-n 0 --ram {size}")).until_says("of memory available");
    assert!(host.chosen("-m 1G").is_some());
    first.finish().succeeds();
    second.until_running();
}

#[test]
fn of_many_users_launches_at_once_only_as_many_run_as_there_are_processors() {
    if !is_root() {
        return skip("root");
    }
    let host = Host::for_jobs(["24G"]).shared();
    host.script("alone", "#!/bin/sh\nmkdir -m 777 room/taken && sleep 0.03 && rmdir room/taken\n");
    host.run("mkdir -m 777 room").succeeds();
    let launch = |number: usize| {
        let command = format!("gpurun {} --cpus 1 ./alone", ["-n 0", "-m 1G", "-m 2G"][number % 3]);
        host.start_as([ALICE, BOB][number % 2], &on_one(&command))
    };
    (0..12).map(launch).collect::<Vec<Job>>().into_iter().for_each(|job| _ = job.finish().succeeds());
}

#[test]
fn status_shows_what_is_left_and_why_a_job_waits() {
    let host = Host::for_jobs(["24G"]);
    let _first = idle(&host, "-m 1G --cpus 0.75 --max-time 1h").until_running();
    let _second = idle(&host, "-m 1G --cpus 1").until_says("the host has 0.25 of 1 processor available");
    host.run(&on_one("gpurun status")).prints("of memory and 0.25 of 1 processor available");
    let status: Value = serde_json::from_str(&host.run(&on_one("gpurun status --json")).stdout).unwrap();
    let (shown, claim) = (&status["host"], &status["claims"][0]);
    assert_eq!(
        json!([shown["cpus"], shown["cpus_available"], claim["cpus"], claim["ram_mib"]]),
        json!([1, 0.25, 0.75, null])
    );
    assert!((3500..=3600).contains(&status["queue"][0]["starts_in_s"].as_u64().unwrap()), "{status}");
}

#[test]
fn a_waiter_that_has_been_overtaken_keeps_the_processors_also_from_jobs_without_a_gpu() {
    let host = Host::for_jobs(["24G"]);
    let first = idle(&host, "-n 0 --cpus 0.5").until_running();
    let large = idle(&host, "--name large --cpus 1").until_queued();
    let overtaker = idle(&host, "-n 0 --cpus 0.5").until_running();
    first.finish().succeeds();
    let keeps = |file: &std::path::PathBuf| std::fs::read_to_string(file).is_ok_and(|it| it.contains("keeps_host"));
    until("it keeps the host", || host.waiter_files().iter().any(keeps));
    let late = idle(&host, "-n 0 --cpus 0.5").until_says("the host's processors are kept for your large");
    overtaker.finish().succeeds();
    large.until_running().finish().succeeds();
    late.until_running();
}

#[test]
fn what_the_host_can_never_give_is_refused() {
    let host = Host::for_jobs(["24G"]);
    host.run("gpurun --ram 900T true").fails(125, "the host can never have 921600 GiB of memory");
    host.run(&on_one("gpurun -d -n 0 --cpus 2 true"))
        .fails(125, "never have 2 processors available; a job here may use 1");
    host.run("gpurun --cpus 0 true").fails(125, "write a number above 0");
    host.run("gpurun --ram 4 true").fails(125, "it has no unit");
}

#[test]
fn cpus_sets_the_threads_unless_the_user_has_and_a_step_draws_on_its_job() {
    let host = Host::for_jobs(["24G"]);
    let show = "sh -c 'echo $OMP_NUM_THREADS,$MKL_NUM_THREADS.'";
    let run = |words: &str| host.run(&on_one(&format!("env {words} {show}"))).succeeds().stdout;
    assert_eq!([run("gpurun --cpus 1"), run("gpurun -m auto")], ["1,1.\n", ",.\n"]);
    assert_eq!(run("OMP_NUM_THREADS=7 gpurun --cpus 1"), "7,.\n");
    assert_eq!(run("MKL_NUM_THREADS=7 gpurun -n 0 --cpus 0.5"), "1,7.\n");
    assert_eq!(run("OMP_NUM_THREADS=8 GPURUN_CPUS=8 gpurun --cpus 1 gpurun -n 0 --cpus 1"), "1,1.\n");
}

#[test]
fn a_cgroups_limit_holds_and_a_waiter_notices_memory_that_nobody_announces() {
    if !can_limit() {
        return skip("a mount namespace");
    }
    let host = with_cgroup();
    host.run("./limited gpurun --ram 2G true").fails(125, "a job here may use 1 GiB");
    host.run("./limited gpurun --cpus 2 true").fails(125, "a job here may use 1");
    // A promise outside the cgroup takes nothing from it.
    let _outside = host.launch("-n 0 --ram 2G").until_running();
    set_used(&host, 800);
    let job =
        host.start("./limited gpurun --ram 50% gpusim job say=running").until_says("224 MiB of 512 MiB of memory");
    set_used(&host, 100);
    job.until_running();
}

#[test]
fn what_a_job_has_taken_does_not_count_twice() {
    if !can_limit() {
        return skip("a mount namespace");
    }
    let host = with_cgroup();
    let _job = host.start("./limited gpurun -n 0 --ram 600M gpusim job ram=300M say=running wait").until_running();
    set_used(&host, 300);
    until("the rest is available", || host.run("./limited gpurun status").stdout.contains("Host: 424 MiB of 1 GiB"));
}

#[test]
fn pages_that_workers_share_count_once_and_the_next_run_is_promised_the_peak_plus_a_fifth() {
    let host = Host::for_jobs(["24G"]);
    let start = || host.start("gpurun -m auto gpusim job use=1G ram=100M workers=4 say=running wait").until_running();
    let first = start();
    until("it is measured", || reported(&host, 0)["ram_mib"].as_u64() >= Some(100));
    first.finish().succeeds();
    let peak = host.history()[0]["peak_ram_mib"].as_u64().unwrap();
    assert!((100..130).contains(&peak), "{peak}");
    let _second = start();
    let claim = &host.status()["claims"][0];
    assert_eq!(json!([claim["ram_mib"], claim["cpus"]]), json!([(peak * 6).div_ceil(5), null]));
}

#[test]
fn pages_count_once_also_if_the_parent_lets_go_of_them_while_they_are_examined() {
    if !has_strace() {
        return skip("strace, to hold the keeper up");
    }
    let host = Host::for_jobs(["24G"]);
    let steps = "ram=100M workers=1 wait 'exec=exec gpusim job ram=20M wait'";
    let slow = "strace -f --seccomp-bpf -o calls -P smaps_rollup -e trace=openat -e inject=openat:delay_enter=1s";
    let job = host.start(&format!("{slow} gpurun -n 0 gpusim job {steps}"));
    let calls = || std::fs::read_to_string(host.path("calls")).unwrap_or_default();
    until("they are examined", || calls().contains("smaps_rollup"));
    let _job = job.proceed();

    until("the next program is measured", || reported(&host, 0)["ram_mib"].as_u64() >= Some(120));
    assert!(reported(&host, 0)["overall"]["ram_mib"].as_u64() < Some(150), "{}", reported(&host, 0));
}

#[test]
fn workers_that_are_too_large_to_examine_count_once_and_separate_programs_each() {
    let host = Host::for_jobs(["24G"]);
    let programs = "gpusim job ram=100M sleep=60000 & exec gpusim job ram=200M workers=8 say=running wait";
    let _job = host.start(&format!("gpurun -n 0 sh -c '{programs}'")).until_running();
    until("both are measured", || reported(&host, 0)["ram_mib"].as_u64() >= Some(300));
    assert!(reported(&host, 0)["overall"]["ram_mib"].as_u64() < Some(330), "{}", reported(&host, 0));
}

#[test]
fn the_keeper_counts_the_work_of_a_jobs_children() {
    let host = Host::for_jobs(["24G"]);
    let _job = host.start("gpurun -n 0 sh -c 'gpusim job spin=1100; echo running; cat'").until_running();
    until("it is measured", || reported(&host, 0)["overall"]["millicpus"].as_u64() > Some(0));
}

#[test]
fn while_auto_knows_nothing_it_starts_one_run_for_each_processor_and_then_packs_idle_ones() {
    let host = Host::for_jobs(["24G"]);
    host.script("run", "#!/bin/sh\nexec gpusim job use=1G say=running wait\n");
    let run = |seed: usize| host.start(&on_one(&format!("gpurun -m auto:2G ./run {seed}")));
    let first = run(0).until_running();
    let rest: Vec<Job> = (1..5).map(|seed| run(seed).until_says("0 of 1 processor available, as -m auto")).collect();
    first.finish().succeeds();
    let _running: Vec<Job> = rest.into_iter().map(Job::until_running).collect();
}

#[test]
fn a_learned_figure_that_is_too_large_starts_alone() {
    let host = Host::for_jobs(["24G"]);
    host.script("run", "#!/bin/sh\nexec gpusim job use=1G say=running wait\n");
    let run = || host.start("gpurun -m auto ./run");
    let teacher = run().until_running();
    until("it is measured", || !reported(&host, 0).is_null());
    teacher.finish().succeeds();
    host.history();
    host.run(r#"sed -Ei 's/"(peak_ram_mib|used_millicpus)":[0-9]+/"\1":999999999/g' state/gpurun/history/*"#)
        .succeeds();
    let first = run().until_running();
    let second = run().until_says("of memory available, as -m auto guesses it");
    first.finish().succeeds();
    second.until_running();
}

#[test]
fn the_machines_max_jobs_counts_all_of_a_users_jobs_but_not_their_steps() {
    let host = Host::for_jobs(["24G"]);
    std::fs::write(host.path("gpurun.toml"), "max-jobs = 2\n").unwrap();
    let first = host.launch("-n 0 --name one").until_running();
    host.run("gpurun -m 2G gpurun -m 1G gpurun -n 0 true").succeeds();
    let _second = host.launch("-m 1G --name two").until_running();
    let third = host.launch("-n 0 --max-jobs 9").until_says("this machine's max-jobs of 2: 2 of your jobs are running");
    host.run("gpurun pick -m 1G").succeeds();
    first.finish().succeeds();
    third.until_running();
}
