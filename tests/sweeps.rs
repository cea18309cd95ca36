//! A sweep is queued from a file, paused, gathered by a job without a GPU, and run again where it has failed.

use serde_json::{Value, json};

use crate::support::{Host, SCHEDULER, until};

/// `./run N` fails for an even N until `mended` exists.
fn host() -> Host {
    let host = Host::for_jobs(["24G"]);
    host.script("run", "#!/bin/sh\necho $1 >>ran; echo \"run $1 $LR\"; [ -e mended ] || [ $(($1 % 2)) = 1 ]\n");
    host.script("runs.txt", "# a sweep\n./run 1\n\nLR='a b' ./run 2\n./run 3 >three\n./run 4\n");
    host
}

fn ran(host: &Host) -> String {
    host.read("ran").replace('\n', "")
}

#[test]
fn the_whole_story() {
    let host = host();
    let ids = host.run("gpurun -d -m auto --each runs.txt").succeeds().says("4 jobs named runs are queued").stdout;
    let ids: Vec<&str> = ids.lines().collect();
    host.detach("-n 0 --after-any runs --name table sh -c 'echo [$CUDA_VISIBLE_DEVICES] $(cat ran)'");
    host.run("gpurun --follow table").succeeds().prints("[] 1 2 3 4");
    host.run("gpurun status --failed").prints("run 2 a b").prints("gpurun --rerun runs");
    host.script("mended", "");
    assert_eq!(host.run("gpurun --rerun runs").succeeds().stdout, format!("{}\n{}\n", ids[1], ids[3]));
    host.run("gpurun --follow runs").succeeds().says("4 jobs: 4 succeeded");
    assert_eq!((&*ran(&host), &*host.read("three"), host.history().len()), ("123424", "run 3 \n", 5));
    assert_eq!(host.run("gpurun --rerun runs").succeeds().says("nothing to run again").stdout, "");
    host.run(&format!("gpurun --follow {}", ids[1])).succeeds().prints("run 2 a b\ngpurun: ");
}

#[test]
fn a_file_is_queued_whole_or_not_at_all() {
    let host = host();
    host.run("printf './run 1\\n./run \"2\\n' | gpurun -d --each -").fails(125, "line 2 of stdin");
    host.run("gpurun -d -m 99G --each runs.txt").fails(125, "can ever have");
    assert_eq!(host.run("find state ledger/queue -name '*.jsonl' -o -name '0*-*' -o -name '*.log'").stdout, "");
    let queued =
        host.run("printf '\\357\\273\\277./run 1\\r\\n./run 3' | gpurun -d --json --name x --each -").succeeds();
    let jobs: Value = serde_json::from_str(&queued.stdout).unwrap();
    assert_eq!((&jobs[1]["command"], &jobs[1]["name"]), (&json!(["sh", "-c", "./run 3"]), &json!("x")));
    host.run("gpurun --follow x").succeeds();
    assert_eq!(ran(&host), "13");
}

#[test]
fn a_rerun_has_what_the_job_had_but_for_the_options_that_are_given_and_its_secrets() {
    let host = host();
    let job = "sh -c 'echo ${PWD##*/} $LR $(umask) $GPURUN_MEMORY_MIB ${API_KEY-none} ${NEW-none}; exit 3'";
    let queue = format!("mkdir here; cd here; umask 027; LR=2 API_KEY=old gpurun -dq -m 2G --max-time 1h {job}");
    let id = host.run(&queue).succeeds().stdout.trim().to_owned();
    let again = |words: &str| host.run(&format!("gpurun -q --follow sh; {words} && gpurun --follow {id} | tail -n 1"));
    again("LR=5 NEW=1 API_KEY=new GPURUN_MIN_FREE=9G gpurun --rerun sh").prints("here 2 0027 2048 new none");
    again("gpurun --rerun sh -m 3G").prints("here 2 0027 3072 none none").says("API_KEY will be missing");
    again("gpurun --rerun --mine").prints("here 2 0027 3072");
    host.run("gpurun --rerun sh -m 99G").fails(125, "can ever have 99 GiB");
    host.run("rm state/gpurun/environments/*; gpurun --rerun sh").fails(125, "environment is no longer stored");
}

#[test]
fn skipped_jobs_come_back_with_the_job_that_failed_and_wait_for_it() {
    let host = host();
    host.set_full(true);
    host.detach("--name train ./run 2");
    host.detach("--name eval --after train ./run 3");
    host.detach("--name plot -n 0 --after eval ./run 5");
    host.set_full(false);
    host.run("gpurun --follow plot").fails(125, "(eval) had to succeed first");
    host.run("gpurun --rerun eval").fails(125, "(train) had to succeed first");
    host.script("mended", "");
    host.run("gpurun --rerun train").succeeds().says("queued 3 jobs again");
    host.run("gpurun --follow train eval plot").succeeds();
    assert_eq!(ran(&host), "2235");
}

#[test]
fn two_reruns_at_once_start_a_job_once_and_an_id_runs_a_success_again() {
    let host = host();
    host.run("gpurun -d --each runs.txt; gpurun --follow runs; touch mended");
    let reruns = [(); 3].map(|()| host.start("gpurun --rerun runs"));
    let ids: String = reruns.into_iter().map(|rerun| rerun.finish().succeeds().stdout).collect();
    host.run("gpurun --follow runs").succeeds();
    assert_eq!((ids.lines().count(), &*ran(&host)), (2, "123424"));
    host.run(&format!("gpurun -q --follow $(gpurun --rerun {})", &ids[..16])).succeeds();
    assert_eq!(ran(&host), "1234242");
}

#[test]
fn after_a_reboot_the_lost_jobs_run_again_in_order() {
    let host = host();
    host.script("runs.txt", "./run 1\n./gated a\n./run 3\n./run 5\n");
    host.run("gpurun -d --each runs.txt && gpurun -d -n 0 --after runs ./run 7").succeeds();
    host.until_started("a");
    host.reboot();
    host.run("gpurun status --mine").prints("gpurun --rerun --lost");
    host.open("a");
    host.run("gpurun --rerun --lost").succeeds().says("queued 4 jobs again");
    host.run("gpurun --follow runs run").succeeds().says("5 jobs: 5 succeeded");
    assert_eq!(ran(&host), "1357");
}

#[test]
fn a_job_that_exits_0_at_a_shutdown_is_lost_and_nothing_starts_after_it() {
    let host = host();
    host.script("saves", "#!/bin/sh\ntrap 'echo saved >>ran; exit 0' TERM\n./gated a & wait\n");
    host.detach("./saves");
    host.until_started("a");
    host.detach("./run 1");
    host.detach("-n 0 --after saves --after run --name table ./run 3");
    host.shut_down();
    host.reboot();
    assert_eq!((&*ran(&host), host.history_of(&["ended_by"])), ("saved", json!([["lost"], ["lost"], ["lost"]])));
    host.open("a");
    host.run("gpurun --rerun --lost").succeeds().says("queued 3 jobs again");
    host.run("gpurun --follow saves run table").succeeds();
    assert_eq!(ran(&host), "saved13");
}

#[test]
fn a_job_that_cannot_be_restored_is_refused_with_its_command_and_the_others_run() {
    let host = host();
    host.run("bash -c 'gpurun -d --name x ./run 2 <(echo)'; gpurun -d --name x ./run 4; gpurun --follow x");
    assert_eq!(host.run("gpurun --rerun x").fails(125, "it was given a pipe").stdout.lines().count(), 1);
    let old = json!({"format": 1, "id": "00000000000000aa", "name": "old", "command": ["python", "a b.py"],
        "folder": "/my work", "log": "/log", "host": "h", "boot": "b", "queued": "2026-01-01T00:00:00Z",
        "ended": "2026-01-01T00:00:01Z", "gpus": [], "status": 1, "ended_by": "exit"});
    host.script("state/gpurun/history/old.jsonl", &format!("{old}\n"));
    host.run("gpurun --rerun old").fails(125, "earlier release").says("cd '/my work' && gpurun -d python 'a b.py'");
}

#[test]
fn an_environment_is_deleted_a_day_after_success_and_a_month_after_a_failure() {
    let host = host();
    host.run("A=1 gpurun -d true; A=2 gpurun -d false; gpurun --follow true false");
    let after = |days: u32| {
        until("the keepers have gone", || host.helpers("gpurun-keeper").is_empty());
        let then = format!("$(date -u -d '-{days} days' +%FT%TZ)");
        let age = format!(
            "sed -i \"s/\\\"ended\\\":\\\"[^\\\"]*/\\\"ended\\\":\\\"{then}/\" history/*; touch -d {then} environments/*"
        );
        host.run(&format!("(cd state/gpurun; {age}); gpurun true")).succeeds();
        until("the keeper has tidied", || host.helpers("gpurun-keeper").is_empty());
        host.run("grep -ho '\"A\",\"[12]' state/gpurun/environments/* | sort | tr -dc 12").stdout
    };
    assert_eq!([0, 2, 31].map(after), ["12", "2", ""]);
}

#[test]
fn retry_on_says_which_failures_go_to_the_back_of_the_queue() {
    let host = host();
    host.set_full(true);
    host.detach("--name x --retries 2 --retry-on error ./run 2");
    host.detach("--name x --retries 2 ./run 4");
    host.detach("--name x --retries 1 --retry-on max-time,memory --max-time 0.3s sh -c './run 5; sleep 60'");
    host.set_full(false);
    host.run("gpurun --follow x").fails(1, "3 failed");
    assert_eq!(ran(&host), "245252");
    let id = host.detach("--retries 5 --retry-on error,max-time ./gated a");
    host.until_started("a");
    host.run(&format!("gpurun --cancel {id}; gpurun --follow {id}")).fails(143, "cancelled");
    assert_eq!(host.history().pop().unwrap()["retries"], 0);
}

#[test]
fn a_job_without_a_gpu_needs_no_driver_and_keeps_to_max_jobs() {
    let host = host();
    let detach =
        |tag: &str| host.run(&format!("LD_LIBRARY_PATH= gpurun -d -n 0 --max-jobs 2 ./gated {tag}")).succeeds();
    for (tag, state) in [("a", "has started"), ("b", "has started"), ("c", "is queued"), ("d", "is queued")] {
        detach(tag).says(state);
    }
    host.run("gpurun status").prints("held back by --max-jobs 2");
    host.open("b");
    host.until_started("c");
    assert!(!host.has_started("d"));
    host.run("gpurun --cancel --mine").succeeds().says("cancelled 2 running jobs, 1 waiter");
    assert_eq!(host.get("inits"), 1);
}

#[test]
fn a_job_without_a_gpu_passes_those_that_wait_for_one_and_works_inside_a_job() {
    let host = host();
    let _owner = host.launch("").until_running();
    host.detach("true");
    host.run("GPURUN_MIN_FREE=auto gpurun --no-wait -n 0 ./run 1").succeeds().says("running without a GPU");
    host.run("gpurun --cancel --mine").succeeds();
    let steps = "gpurun -n 0 printenv GPURUN_COUNT; gpurun --follow $(gpurun -dq -n 0 ./run 3)";
    assert_eq!(host.run(&format!("gpurun --max-jobs 1 sh -c '{steps}'")).succeeds().stdout, "0\nrun 3 \n");
}

#[test]
fn a_job_without_a_gpu_does_not_wait_for_itself_and_is_cancelled_with_its_daemons() {
    let host = host();
    host.detach("./run 1");
    host.run("gpurun -n 0 gpurun --follow --mine").succeeds();
    let id = host.detach("-n 0 sh -c '(setsid ./gated a &); exec ./gated b'");
    let daemon = host.until_started("a");
    host.run(&format!("gpurun --cancel {id}")).succeeds();
    until("the daemon has ended", || crate::support::state_of(daemon).is_none_or(|state| state == 'Z'));
}

#[test]
fn a_batch_that_the_queue_has_no_room_for_is_refused_whole() {
    let host = host();
    host.run("gpurun true").succeeds();
    // The names alone count, and these are of another user.
    for n in 0..50_001 {
        let name = format!("ledger/queue/{n:016x}-{n:016x}-0000ee49-00000001-{n:016x}");
        std::fs::hard_link(host.path("gpurun.toml"), host.path(&name)).unwrap();
    }
    host.run("yes : | head -100000 | gpurun -d --each -").fails(125, "has room for 150000");
}

#[test]
fn a_paused_waiter_lets_others_pass_and_keeps_its_place_also_through_a_crash() {
    let host = host();
    host.set_full(true);
    host.detach("--name sweep ./run 1");
    let foreground = host.start("gpurun --name sweep ./run 3").until_queued();
    host.detach("./gated a");
    host.detach("./run 5");
    host.run("gpurun --pause sweep").succeeds().says("paused 2 waiters");
    let foreground = foreground.until_says("paused");
    host.signal_helpers(SCHEDULER, nix::sys::signal::Signal::SIGKILL);
    host.set_full(false);
    host.until_started("a");
    let paused = host.status()["queue"].as_array().unwrap().iter().filter(|it| it["paused"] == true).count();
    host.run("gpurun --pause gated").fails(125, "is left alone: it runs without the guard");
    host.run("gpurun --resume sweep nobody").fails(125, "no job 'nobody'").says("resumed 2 waiters");
    host.open("a");
    foreground.finish().succeeds();
    host.run("gpurun --follow --mine").succeeds();
    assert_eq!((paused, &*ran(&host)), (2, "135"));
}

#[test]
fn status_has_the_command_and_log_of_ones_own_waiters() {
    let host = host();
    host.set_full(true);
    host.detach("--log out ./run 1");
    let _foreground = host.start("gpurun ./run 3").until_queued();
    let queue = &host.status()["queue"];
    let facts = [&queue[0]["command"], &queue[0]["log"], &queue[1]["command"], &queue[1]["log"]];
    assert_eq!(json!(facts), json!([["./run", "1"], host.path("out"), ["./run", "3"], null]));
}

#[test]
fn a_sweep_that_awaits_a_sweep_has_the_list_once_and_keeps_it_when_its_scheduler_is_killed() {
    let host = Host::for_jobs(["24G"]);
    let first = host.detach("--name first ./gated a");
    host.run("seq 300 | sed 's/.*/true/' >lines; gpurun -d --name first --each lines").succeeds();
    let last = host.detach("--name first ./gated z 3");
    host.run("gpurun -d -n 0 --name second --after first --each lines").succeeds();
    host.detach("-n 0 --name table --after-any first touch table");
    host.run("gpurun status second").prints("until 302 jobs have ended");
    let mentions = host.run(&format!("grep -rl {first} state ledger | wc -l")).stdout;
    assert!(mentions.trim().parse::<u32>().unwrap() < 20, "{mentions} files");

    host.signal_helpers(SCHEDULER, nix::sys::signal::Signal::SIGKILL);
    host.run("gpurun --cancel second").succeeds();
    host.run("gpurun --rerun second").succeeds().says("queued 300 jobs again");
    let waiting = host.run("gpurun status --json").succeeds().stdout;
    assert!(waiting.contains("until 302 jobs have ended"));
    host.run(&format!("gpurun --cancel {last}")).succeeds();
    host.run("gpurun --follow second").fails(1, "300 jobs").prints("had to succeed");
    assert!(!host.path("table").exists());
    host.run("gpurun --cancel first; gpurun --follow table").succeeds();
}

#[test]
fn a_rerun_tells_of_the_results_that_it_outdates_and_of_failures_that_it_does_not_cover() {
    let host = host();
    host.run("gpurun -d --each runs.txt").succeeds();
    let table = host.detach("-n 0 --after-any runs --name table sh -c 'wc -l <ran >table'");
    host.run("gpurun --follow table; touch mended").succeeds();
    host.set_full(true);
    host.run("gpurun --rerun runs").succeeds().says(&format!("gpurun --rerun {table}"));
    host.run(&format!("gpurun --rerun {table}")).succeeds();
    host.set_full(false);
    host.run("gpurun --follow table").succeeds();
    assert_eq!(host.read("table"), "6\n");

    host.run("gpurun -d --name lr false; gpurun --follow lr; gpurun -d --name lr true; gpurun --follow lr").succeeds();
    host.run("gpurun --rerun lr").succeeds().says("nothing to run again, but 1 job of earlier sweeps failed");
}

#[test]
fn a_job_that_still_awaits_a_sweep_also_awaits_what_is_run_again() {
    let host = Host::for_jobs(["24G"; 2]);
    host.detach("--name runs ./gated slow");
    let table = "-n 0 --after-any runs --name table sh -c 'ls >>tables'";
    host.script("flaky", "#!/bin/sh\n[ -e mended ] && ./gated again && touch result\n");
    let flaky = host.detach("--name runs ./flaky");
    host.detach(table);
    host.run(&format!("gpurun --follow {flaky}")).fails(1, "exit 1");
    host.detach(table);
    let foreground = host.start("gpurun -n 0 --after-any runs test -e result").until_queued();
    host.run("touch mended; gpurun --rerun runs").succeeds();
    host.until_started("again");
    host.open("slow");
    until("they await the one that is left", || {
        host.run("gpurun status --json").stdout.matches("until your runs").count() == 3 && host.history().len() == 1
    });
    host.open("again");
    foreground.finish().succeeds();
    host.run("gpurun --follow table").succeeds();
    assert_eq!(host.read("tables").matches("result").count(), 2);
}

#[test]
fn a_job_that_was_paused_when_it_was_lost_comes_back_paused() {
    let host = host();
    host.set_full(true);
    host.detach("--name held ./run 1");
    host.run("gpurun --pause held").succeeds();
    host.reboot();
    host.set_full(false);
    host.run("gpurun --rerun --lost").succeeds().says("1 still paused");
    host.run("gpurun ./run 3; gpurun status held").prints("paused");
    host.run("gpurun --resume held && gpurun --follow held").succeeds();
    assert_eq!(ran(&host), "31");
}
