//! The four rules of the queue.

use nix::sys::signal::Signal;

use crate::support::{Host, Job, is_root, skip, until};

const ALICE: u32 = 61001;
const BOB: u32 = 61002;
const CAROL: u32 = 61003;

/// Ends jobs as they start, and returns their positions in the order in which they did.
fn starting_order(jobs: Vec<Job>) -> Vec<usize> {
    let mut jobs: Vec<(usize, Job)> = jobs.into_iter().enumerate().collect();
    let mut order = Vec::new();
    while !jobs.is_empty() {
        until("one starts", || jobs.iter().any(|(_, job)| job.is_running()));
        let (position, job) = jobs.remove(jobs.iter().position(|(_, job)| job.is_running()).unwrap());
        job.finish().succeeds();
        order.push(position);
    }
    order
}

#[test]
fn one_users_requests_start_in_order_of_arrival() {
    let host = Host::with_gpus(["24G"]).instant();
    let first = host.launch("").until_running();
    let requests = ["-m 20G", "", "-m 13G", "-m 20G", "-x -m 1G", "", "-m 14G", "-m 15G", "", "-m 20G"];
    let jobs = requests.iter().map(|request| host.launch(request).until_queued()).collect();
    first.finish();
    assert_eq!(starting_order(jobs), (0..requests.len()).collect::<Vec<_>>());
}

#[test]
fn users_take_turns() {
    if !is_root() {
        return skip("root, to be several users");
    }
    let host = Host::with_gpus(["24G"]).instant().shared();
    let first = host.launch("").until_running();
    let jobs =
        [ALICE, ALICE, ALICE, BOB, BOB, CAROL].iter().map(|&user| host.launch_as(user, "").until_queued()).collect();
    let shown: Vec<String> = host.status()["queue"]
        .as_array()
        .unwrap()
        .iter()
        .map(|waiter| waiter["user"].as_str().unwrap().into())
        .collect();
    assert_eq!(shown, ["61001", "61002", "61003", "61001", "61002", "61001"]);
    first.finish();
    assert_eq!(starting_order(jobs), [0, 3, 5, 1, 4, 2]);
}

#[test]
fn a_one_job_user_starts_within_two_job_ends_behind_a_sweep_of_200() {
    if !is_root() {
        return skip("root, to be several users");
    }
    let host = Host::with_gpus(["24G"; 4]).instant().shared();
    let _carol = host.launch_as(CAROL, "").until_running();
    let mut sweep: Vec<Job> = (0..200).map(|_| host.launch_as(ALICE, "")).collect();
    until("the sweep has filled the machine", || sweep.iter().filter(|job| job.is_running()).count() == 3);
    host.until_waiting(197);
    let bob = host.launch_as(BOB, "").until_queued();
    for _ in 0..2 {
        if !bob.is_running() {
            sweep.remove(sweep.iter().position(Job::is_running).unwrap()).finish().succeeds();
            until("the GPU is taken", || bob.is_running() || sweep.iter().filter(|job| job.is_running()).count() == 3);
        }
    }
    assert!(bob.is_running());
}

#[test]
fn a_four_gpu_job_starts_under_an_endless_stream_of_small_ones() {
    if !is_root() {
        return skip("root, to be several users");
    }
    let host = Host::with_gpus(["24G"; 4]).instant().shared();
    let stream = "sh -c 'while gpurun -q -m 10G gpusim job use=10G say=small sleep=150; do :; done'";
    let streams: Vec<Job> = [ALICE, BOB].repeat(6).into_iter().map(|user| host.start_as(user, stream)).collect();
    let streams: Vec<Job> = streams.into_iter().map(|stream| stream.until_prints("small")).collect();
    host.start_as(CAROL, "gpurun -n 4 gpusim job use=23G").finish().succeeds().says("waiting");
    assert!(streams.iter().all(|stream| !stream.has_ended()));
}

#[test]
fn a_later_request_overtakes_one_that_cannot_start_but_only_for_one_generation() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let before = host.launch("").until_running();
    let big = host.launch("-n 2").until_queued();
    let overtaker = host.launch("").until_running();
    before.finish();
    let late = host.launch("").until_says("GPU 0 is kept for ");
    assert_eq!(host.chosen("-m 1G"), None);
    overtaker.finish();
    let big = big.until_running();
    assert!(!late.is_running());
    big.finish();
    late.until_running();
}

#[test]
fn only_the_gpus_that_a_waiter_needs_are_closed() {
    let host = Host::with_gpus(["24G"; 3]).instant();
    let before = host.launch("--only 0").until_running();
    let _big = host.start("CUDA_VISIBLE_DEVICES=0,1 gpurun -n 2 true").until_queued();
    let _overtaker = host.launch("--only 1").until_running();
    before.finish();
    assert_eq!(host.chosen(""), Some(vec![2]));
    assert_eq!(host.chosen("--only 0"), None);
}

#[test]
fn a_waiter_for_a_strangers_gpu_closes_nothing() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let _stranger = host.stranger(0, "context");
    let _big = host.launch("-n 2").until_queued();
    let _overtaker = host.launch("-m 4G --only 1").until_running();
    assert_eq!(host.chosen("-m 4G --only 1"), Some(vec![1]));
}

#[test]
fn a_container_that_sees_one_gpu_respects_a_closure_that_it_cannot_judge() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let before = host.launch("").until_running();
    let _big = host.launch("-n 2").until_queued();
    let _overtaker = host.launch("").until_running();
    before.finish();
    let has_closed =
        |file: &std::path::PathBuf| std::fs::read_to_string(file).is_ok_and(|record| record.contains("\"closes\":[\""));
    until("it has said so", || host.waiter_files().iter().any(has_closed));
    assert_eq!(host.chosen_under("GPUSIM_CARDS=0", ""), None);
}

#[test]
fn no_wait_does_not_jump_the_queue() {
    let host = Host::with_gpus(["24G"]).instant();
    let first = host.launch("").until_running();
    let _slow = host.launch("--interval 1h").until_queued();
    first.finish();
    host.run("gpurun --no-wait true").fails(124, "ahead in the queue");
}

#[test]
fn a_suspended_waiter_loses_its_say_and_has_its_place_again_when_it_resumes() {
    let host = Host::with_gpus(["24G"]).instant();
    let first = host.launch("").until_running();
    let [suspended, second, third] = [(); 3].map(|()| host.launch("").until_queued());
    suspended.signal(Signal::SIGSTOP);
    first.finish();
    let second = second.until_running();
    assert_eq!(host.status()["queue"][1]["suspended"], true);
    suspended.signal(Signal::SIGCONT);
    until("it is back", || host.status()["queue"][0]["pid"] == suspended.pid());
    second.finish();
    let _resumed = suspended.until_running();
    assert!(!third.is_running());
}

#[test]
fn waiters_share_a_reader_of_the_driver_and_move_up_when_those_ahead_die_or_stop() {
    let host = Host::with_gpus(["24G"]).instant();
    let first = host.launch("").until_running();
    let mut jobs: Vec<Job> = (0..12).map(|size| host.launch(&format!("-m {}", 20000 + size)).until_queued()).collect();
    until("they share one reader", || host.helpers("gpurun-nvml").len() == 1);
    let last = jobs.pop().unwrap();
    jobs[..5].iter().for_each(Job::kill);
    jobs[5..].iter().for_each(|job| job.signal(Signal::SIGSTOP));
    first.finish();
    last.until_running();
}

#[test]
fn a_waiter_far_back_overtakes_as_soon_as_it_alone_can_start() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let [_busy, freed] = [0, 1].map(|gpu| host.stranger(gpu, "use=20G"));
    let _blocked: Vec<Job> = (0..10).map(|_| host.launch("--only 0").until_queued()).collect();
    let last = host.launch("--only 1").until_queued();
    freed.finish();
    last.until_running();
}
