//! With `--hold`, a program that knows nothing of gpurun cannot snatch the GPU, and the job is never harmed.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Host, can_unshare, is_root, skip, until};

const ALL: u64 = 24096;
const HEADROOM: u64 = 1024;
/// What a hold takes of a whole card.
const WHOLE: u64 = ALL - HEADROOM;

/// Contexts are slower than on hardware, so that a keeper is in time on a crowded test machine.
pub fn patient_host<const N: usize>(cards: [&str; N]) -> Host {
    let host = Host::with_gpus(cards);
    host.sim("set context_ms=700");
    host
}

/// The most that a keeper has held on `gpu` since the last call, for holds that end before a test can look.
pub fn most_held(host: &Host, gpu: usize) -> u64 {
    let most = host.get(&format!("{gpu} most_held"));
    host.sim(&format!("set {gpu} most_held=0"));
    most
}

#[test]
fn a_rival_gets_the_card_without_a_hold_and_not_with_one() {
    let host = patient_host(["24G"]);
    // Like most, this rival looks before it leaps.
    let rival =
        "sh -c 'test $(gpusim get 0 free) -lt 20000 && echo running || exec gpusim job use=20G say=running wait'";
    for (option, code) in [("", 1), ("--hold", 0)] {
        let job = host.start(&format!("gpurun {option} gpusim job say=running wait use=23G")).until_running();
        let rival = host.start(rival).until_running();
        assert_eq!(job.finish().code, code, "{option}");
        rival.finish();
    }
}

#[test]
fn the_job_finds_exactly_the_free_memory_that_it_would_without_a_hold() {
    let host = patient_host(["24G", "24G"]);
    for (request, held) in [("-n 2", WHOLE), ("-n 2 -m 10001", 10000)] {
        let free = |option: &str| {
            host.run(&format!("gpurun {request} {option} gpusim job show-free leave=2")).succeeds().stdout
        };
        assert_eq!(free(""), "free 23570\nfree 23570\n");
        for option in ["--hold", "--hold=until-exec", "--hold=between-steps"] {
            assert_eq!(free(option), free(""), "{option}");
            assert_eq!([most_held(&host, 0), most_held(&host, 1)], [held; 2], "{option}");
        }
    }
}

#[test]
fn a_whole_card_is_held_but_for_a_gib_and_a_share_exactly_and_neither_counts_twice() {
    let host = patient_host(["24G", "24G"]);
    let _jobs = [host.launch("--hold --only 0").until_running(), host.launch("--hold --only 1 -m 10G").until_running()];
    assert_eq!([host.get("0 free"), host.get("1 free")], [HEADROOM, ALL - 10240]);
    assert_eq!(host.available(), [0, ALL - 10240]);
    assert_eq!(host.get("0 contexts") + host.get("1 contexts"), 0);
}

#[test]
fn each_gpu_is_released_as_the_job_reaches_it() {
    let host = patient_host(["24G", "24G"]);
    let job = host
        .start("gpurun --hold -n 2 gpusim job context=1 say=second wait context=0 say=first wait")
        .until_prints("second");
    assert_eq!([host.get("0 free"), host.get("1 free")], [HEADROOM, ALL - 526]);
    let _job = job.proceed().until_prints("first");
    assert_eq!(host.get("0 free"), ALL - 526);
}

#[test]
fn memory_is_released_oldest_first_so_that_the_jobs_context_does_not_scatter() {
    let host = patient_host(["24G"]);
    host.run("gpurun --hold gpusim job use=23G").succeeds();
    assert_eq!(most_held(&host, 0), WHOLE);
    assert_eq!(host.get("0 backward_frees"), 0);
}

#[test]
fn until_exec_releases_before_the_command_starts_and_still_keeps_cuda_warm() {
    let host = patient_host(["24G"]);
    let _job = host.start("gpurun --hold=until-exec sh -c 'gpusim get 0 free; read x'").until_prints("24096\n");
    assert_eq!(most_held(&host, 0), WHOLE);
    assert_eq!(host.helpers("gpurun-keeper").len(), 1);
}

#[test]
fn between_steps_holds_again_after_each_step() {
    let host = patient_host(["24G"]);
    let mut job = host
        .start("gpurun --hold=between-steps sh -ec 'for i in 1 2 3; do gpusim job use=23G; echo step$i; read x; done'");
    for step in 1..=3 {
        job = job.until_prints(&format!("step{step}"));
        host.until_free(0, |free| free == HEADROOM);
        job = job.proceed();
    }
    job.finish().succeeds();
    host.until_free(0, |free| free == ALL);
}

#[test]
fn a_rival_that_got_there_first_sends_the_launch_back_to_waiting() {
    let host = patient_host(["24G"]);
    host.sim("set hold_back=1");
    let job = host.launch("--hold -m 20G");
    until("the keeper is about to allocate", || host.get("held_back") > 0);
    let rival = host.stranger(0, "use=10G");
    host.sim("set hold_back=0");
    let job = job.until_says("another program took the memory").until_says("13.5 GiB of 20 GiB available");
    assert_eq!((host.get("0 free"), host.claim_files().len()), (ALL - 10240, 0));
    rival.finish();
    job.until_running();
}

#[test]
fn another_claims_process_does_not_release_the_hold() {
    let host = patient_host(["24G"]);
    let _held = host.launch("--hold -m 10G").until_running();
    assert_eq!(host.get("0 free"), ALL - 10240);
    let _other = host.start("gpurun -m 4G gpusim job use=4G say=running wait").until_running();
    assert_eq!(host.get("0 free"), ALL - 10240 - 4096);
}

#[test]
fn a_process_that_may_be_the_jobs_releases_it_though_it_is_no_descendant() {
    let host = patient_host(["24G"]);
    let _docker_client = host.launch("--hold").until_running();
    assert_eq!(host.get("0 free"), HEADROOM);
    host.stranger(0, "use=23G").finish().succeeds();
}

#[test]
fn another_users_process_does_not_release_it_but_roots_does() {
    if !is_root() {
        return skip("root, to be several users");
    }
    let host = patient_host(["24G"]).shared();
    let _job = host.launch_as(61001, "--hold").until_running();
    assert_eq!(host.get("0 free"), HEADROOM);
    host.start_as(61002, "gpusim job use=10G").finish().fails(1, "out of memory");
    assert_eq!(host.get("0 free"), HEADROOM);
    host.run("gpusim job use=23G").succeeds();
}

#[test]
fn inside_a_container_a_hidden_process_releases_it() {
    if !can_unshare() {
        return skip("root, for a PID namespace");
    }
    let host = patient_host(["24G"]);
    let _job = host
        .start("unshare --pid --fork --mount-proc --kill-child gpurun --hold gpusim job say=running wait")
        .until_running();
    assert_eq!(host.get("0 free"), HEADROOM);
    host.stranger(0, "use=23G").finish().succeeds();
}

#[test]
fn a_neighbour_that_fills_the_rest_of_the_card_cannot_keep_the_job_from_its_context() {
    let host = patient_host(["24G"]);
    let neighbour = host.start("gpusim job context say=running wait leave=10 say=filled wait").until_running();
    let job = host.start("gpurun --hold -m 10G gpusim job say=running wait use=10G").until_running();
    assert_eq!(host.get("0 free"), ALL - 526 - 10240);
    let _neighbour = neighbour.proceed().until_prints("filled");
    host.until_free(0, |free| free >= HEADROOM);
    job.finish().succeeds();
}

#[test]
fn it_works_in_exclusive_process_mode_and_on_a_mig_slice() {
    let host = patient_host(["24G", "80G"]);
    host.sim("set 0 mode=3");
    host.sim("slice 1 10G 40G");
    host.run("gpurun --hold --only 0 gpusim job use=23G").succeeds();
    assert_eq!(most_held(&host, 0), WHOLE);
    let job = host.start("gpurun --hold --only 1 -m 30G gpusim job say=running wait use=40G").until_running();
    assert_eq!(host.get("3 free"), 10240);
    job.finish().succeeds();
}

#[test]
fn where_processes_are_not_listed_it_ends_at_the_exec_and_says_so() {
    let host = patient_host(["24G"]);
    host.sim("set 0 unlisted=1");
    host.run("gpurun --hold gpusim get 0 free").succeeds().prints("24096").says("the hold ends as the command starts");
    assert_eq!(most_held(&host, 0), WHOLE);
}

#[test]
fn an_unusable_libcuda_fails_a_hold_before_the_wait_and_nothing_else() {
    let host = patient_host(["24G"]);
    host.run("LD_LIBRARY_PATH=$SIM/no-cuda:$SIM gpurun true").succeeds();
    host.sim("set 0 ghost=20G");
    host.run("LD_LIBRARY_PATH=$SIM/no-cuda:$SIM gpurun --hold true")
        .fails(125, "cannot hold memory")
        .says("libcuda.so.1");
    host.run("mkdir stubs; cp $SIM/libcuda.so stubs/libcuda.so.1; LD_LIBRARY_PATH=$PWD/stubs:$SIM gpurun hold")
        .fails(125, "error 34");
    host.sim("set cuda_error=803");
    host.run("gpurun --hold true").fails(125, "cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)");
}

#[test]
fn an_error_code_that_is_newer_than_cudarc_is_reported_by_its_number() {
    let host = patient_host(["24G"]);
    // One lies between the codes that cudarc knows, and one beyond them.
    for code in [987, 54321] {
        host.sim(&format!("set cuda_error={code}"));
        host.run("gpurun --hold true").fails(125, &format!("cuInit failed with error {code}"));
    }
}

#[test]
fn the_toolkits_stub_first_on_the_library_path_is_passed_over_for_the_driver() {
    let host = patient_host(["24G"]);
    host.run("mkdir stubs && cp $SIM/libcuda.so stubs").succeeds();
    let job = host.start("LD_LIBRARY_PATH=$PWD/stubs:$SIM gpurun --hold gpusim job say=running wait use=23G");
    let job = job.until_running();
    assert_eq!(host.get("0 free"), HEADROOM);
    let [keeper] = host.helpers("gpurun-keeper")[..] else { panic!("no single keeper") };
    let mapped = std::fs::read_to_string(format!("/proc/{keeper}/maps")).unwrap();
    assert!(mapped.contains("/libcuda.so.1") && !mapped.contains("/stubs/"), "{mapped}");
    job.finish().succeeds();
}

#[test]
fn a_function_that_libcuda_lacks_is_named_in_an_ordinary_error() {
    let host = patient_host(["24G"]);
    let run_without = |function: &str, command: &str| {
        // The copy has the function under another name of the same length.
        let copy = format!("mkdir -p lacking; LC_ALL=C sed s/{function}/xx{}/g $SIM/libcuda.so.1", &function[2..]);
        host.run(&format!("{copy} >lacking/libcuda.so.1; LD_LIBRARY_PATH=$PWD/lacking:$SIM {command}"))
    };
    for function in ["cuInit", "cuDeviceGetUuid", "cuMemCreate", "cuMemRelease"] {
        run_without(function, "gpurun --hold true")
            .fails(125, &format!("libcuda.so.1 has no {function}; the driver is too old"));
    }
    host.sim("set cuda_error=803");
    run_without("cuGetErrorName", "gpurun --hold true").fails(125, "cuInit failed with error 803");
}

#[test]
fn the_keeper_is_named_for_what_it_is_and_keeps_none_of_the_jobs_files() {
    let host = patient_host(["24G"]);
    for kernel in ["", "gpusim old-kernel"] {
        let job = host.start(&format!("{kernel} gpurun --hold gpusim job say=running wait 9>pipe")).until_running();
        assert_eq!(host.get("0 free"), HEADROOM);
        assert!(std::fs::read_link(format!("/proc/{}/fd/9", job.pid())).unwrap().ends_with("pipe"));
        let [keeper] = host.helpers("gpurun-keeper")[..] else { panic!("no single keeper") };
        assert_eq!(
            std::fs::read_to_string(format!("/proc/{keeper}/cmdline")).unwrap().trim_end_matches('\0'),
            "gpurun-keeper"
        );
        for link in std::fs::read_dir(format!("/proc/{keeper}/fd"))
            .unwrap()
            .flatten()
            .filter_map(|fd| fd.path().read_link().ok())
        {
            assert!(!["pipe", "job-"].iter().any(|part| link.to_string_lossy().contains(part)), "{link:?}");
        }
        job.finish();
        until("the keeper has gone", || host.helpers("gpurun-keeper").is_empty());
    }
}

#[test]
fn the_keeper_survives_what_the_job_survives_and_ends_with_it() {
    let host = patient_host(["24G"]);
    let job =
        host.start("gpurun --hold sh -c 'trap \"\" INT; echo running; read x; echo resumed; read x'").until_running();
    for signal in [Signal::SIGINT, Signal::SIGTSTP, Signal::SIGCONT] {
        job.signal_group(signal);
    }
    let job = job.proceed().until_prints("resumed");
    assert_eq!(host.get("0 free"), HEADROOM);
    job.kill();
    host.until_free(0, |free| free == ALL);
    until("the keeper has gone", || host.helpers("gpurun-keeper").is_empty());
}

#[test]
fn killing_the_keeper_touches_neither_the_job_nor_its_claim() {
    let host = patient_host(["24G"]);
    let job = host.start("gpurun --hold -m 10G gpusim job say=running wait use=10G").until_running();
    assert_eq!(host.get("0 free"), ALL - 10240);
    kill(Pid::from_raw(host.helpers("gpurun-keeper")[0] as i32), Signal::SIGTERM).unwrap();
    host.until_free(0, |free| free == ALL);
    assert_eq!(host.available(), [ALL - 10240]);
    job.finish().succeeds();
}

#[test]
fn a_keepers_own_start_of_cuda_does_not_keep_it_from_all_that_a_card_offers() {
    let host = patient_host(["24G"; 2]);
    host.sim("set init_mib=4");
    for (count, left) in [(1, [HEADROOM, ALL - 4]), (2, [HEADROOM; 2])] {
        let strangers = [0, 1].map(|gpu| host.stranger(gpu, "context"));
        let job = host.launch(&format!("--hold -n {count} -m {ALL}M")).until_queued();
        drop(strangers);
        let job = job.until_running();
        assert_eq!(job.devices().len(), count);
        let mut free = [host.get("0 free"), host.get("1 free")];
        free.sort();
        assert_eq!(free, left);
    }
    host.until_free(0, |free| free == ALL);
    assert_eq!(host.chosen(&format!("--only 0 -m {ALL}M")), Some(vec![0]));
    host.sim("set 0 ghost=16");
    assert_eq!(host.chosen(&format!("--only 0 -m {ALL}M")), None);
}

#[test]
fn several_gpus_are_gathered_as_they_come_free() {
    let host = patient_host(["24G"; 3]);
    let [second, third] = [1, 2].map(|gpu| host.stranger(gpu, "context"));
    let job = host.start("gpurun --hold -n 3 gpusim job use=23G").until_queued();
    host.until_free(0, |free| free == HEADROOM);
    third.finish();
    host.until_free(2, |free| free == HEADROOM);
    assert_eq!(host.chosen(""), None);
    second.finish();
    job.finish().succeeds();
}

#[test]
fn giving_up_or_being_suspended_returns_what_was_gathered() {
    let host = patient_host(["24G"; 2]);
    let _stranger = host.stranger(1, "context");
    host.run("gpurun --hold -n 2 -t 3 true").fails(124, "1 of 2 GPUs ready");
    assert_eq!(most_held(&host, 0), WHOLE);
    assert!(host.claim_files().is_empty());
    host.until_free(0, |free| free == ALL);

    let job = host.launch("--hold -n 2").until_queued();
    host.until_free(0, |free| free == HEADROOM);
    job.signal(Signal::SIGSTOP);
    host.run("gpurun true").succeeds();
    host.until_free(0, |free| free == ALL);
    job.signal(Signal::SIGCONT);
    host.until_free(0, |free| free == HEADROOM);
    job.kill();
    host.until_free(0, |free| free == ALL);
}

#[test]
fn gathering_requests_never_deadlock() {
    let host = patient_host(["24G"; 3]);
    let strangers = [0, 1, 2].map(|gpu| host.stranger(gpu, "context"));
    let jobs = ["0,1", "1,2", "2,0", "0-2"]
        .map(|only| host.start(&format!("gpurun --hold -n all --only {only} true")).until_queued());
    for (gpu, stranger) in strangers.into_iter().enumerate().rev() {
        stranger.finish();
        if gpu == 2 {
            host.until_free(gpu, |free| free == HEADROOM);
        }
    }
    jobs.into_iter().for_each(|job| drop(job.finish().succeeds()));
}

#[test]
fn a_gatherer_yields_to_an_earlier_request_that_could_start() {
    let host = patient_host(["24G"; 3]);
    let [second, _third] = [1, 2].map(|gpu| host.stranger(gpu, "context"));
    let earlier = host.launch("-n 2").until_queued();
    let _later = host.launch("--hold -n 3").until_queued();
    host.until_free(0, |free| free == HEADROOM);
    second.finish();
    assert_eq!(earlier.until_running().devices(), [0, 1]);
}
