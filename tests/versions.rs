//! Users of one machine run different versions against one ledger.

use crate::support::{ALICE, BOB, Host, Job, is_root, skip};

/// The binary of release 0.1.1, which `tests/build-released.sh` builds.
const RELEASED: &str = "GPURUN_TEST_RELEASED";

/// With the release installed as `released`.
fn host<const N: usize>(cards: [&str; N]) -> Option<Host> {
    let released = std::env::var(RELEASED).ok().filter(|_| is_root())?;
    let host = Host::with_gpus(cards).instant().shared();
    host.run(&format!("install -m 755 '{released}' $SIM/released && released --version")).succeeds().prints("0.1.1");
    Some(host)
}

#[test]
fn this_version_and_the_released_one_drain_a_mixed_queue_with_no_double_grant() {
    let Some(host) = host(["24G"; 4]) else { return skip(&format!("root and {RELEASED}")) };
    // Each job takes all that it was promised, so a double grant runs one out of memory.
    let requests = [
        ("-m 6G", 6),
        ("-m 11G", 11),
        ("-m 17G", 17),
        ("", 23),
        ("-n 2 -m 8G", 8),
        ("-n 3", 23),
        ("--only 1-2 -m 5G", 5),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    host.set_full(true);
    let mut start = || {
        let (program, (request, size)) =
            (["gpurun", "released"][random.usize(..2)], requests[random.usize(..requests.len())]);
        let job = format!("gpusim job sleep={} use={size}G sleep={}", random.u32(..10), random.u32(..80));
        host.start_as(ALICE + random.u32(..3), &format!("{program} {request} {job}"))
    };
    let mut jobs: Vec<Job> = (0..60).map(|_| start()).collect();
    host.until_waiting(jobs.len());
    host.set_full(false);
    jobs.extend((0..30).map(|_| start()));
    jobs.into_iter().for_each(|job| drop(job.finish().succeeds()));
    assert_eq!((0..4).map(|gpu| host.get(&format!("{gpu} ooms"))).sum::<u64>(), 0);
    assert!((0..4).any(|gpu| host.get(&format!("{gpu} most_contexts")) > 1), "the jobs must share cards");
}

#[test]
fn each_version_counts_the_others_claims_and_keeps_its_place() {
    for (one, other) in [("gpurun", "released"), ("released", "gpurun")] {
        let Some(host) = host(["24G"]) else { return skip(&format!("root and {RELEASED}")) };
        let job = host.start_as(ALICE, &format!("{one} -m 20G gpusim job say=running wait")).until_running();
        host.start_as(BOB, &format!("{other} --no-wait -m 4G true")).finish().fails(124, "3.5 GiB of 4 GiB available");
        let _settling = host.start_as(ALICE, &format!("{one} --stable-for 1h true")).until_queued();
        job.finish().succeeds();
        host.start_as(BOB, &format!("{other} -t 4 true")).finish().fails(124, "ahead in the queue");
    }
}

#[test]
fn the_released_version_counts_a_claim_that_outlasts_its_command() {
    let Some(host) = host(["24G"]) else { return skip(&format!("root and {RELEASED}")) };
    let (mut script, _) = crate::keeper::start_script(&host, "", "wait");
    host.start_as(BOB, "released --no-wait true").finish().fails(124, "is claimed by");
    let next = host.start_as(BOB, "released true").until_queued();
    script.release();
    next.finish().succeeds();
}

#[test]
fn the_released_version_does_not_wait_for_a_waiter_that_is_held_back() {
    for rule in ["--max-jobs 1", "--quota 1"] {
        let Some(host) = host(["24G"; 2]) else { return skip(&format!("root and {RELEASED}")) };
        let running = host.start_as(ALICE, "released gpusim job say=running wait").until_running();
        let held_back = host.launch_as(ALICE, rule).until_says("held back");
        for user in [ALICE, BOB] {
            host.start_as(user, "released --no-wait true").finish().succeeds();
        }
        running.finish();
        held_back.until_running();
    }
}

#[test]
fn a_waiter_with_a_limit_is_not_starved_by_the_released_version() {
    let Some(host) = host(["24G"; 2]) else { return skip(&format!("root and {RELEASED}")) };
    let stream = "sh -c 'while released -q -m 10G gpusim job use=10G say=small sleep=150; do :; done'";
    let streams = [(); 6].map(|()| host.start_as(BOB, stream)).map(|stream| stream.until_prints("small"));
    host.start_as(ALICE, "gpurun -n 2 --quota 2 --first gpusim job use=23G").finish().succeeds();
    assert!(streams.iter().all(|stream| !stream.has_ended()));
}

#[test]
fn the_released_version_does_not_wait_for_a_job_that_a_reservation_is_not_for() {
    let Some(host) = host(["24G"]) else { return skip(&format!("root and {RELEASED}")) };
    let _hold = host.start_as(ALICE, "gpurun hold -m 4G --for-job big").until_says("holding");
    let _other = host.launch_as(ALICE, "").until_says("is held by your hold");
    host.start_as(BOB, "released --no-wait -m 4G true").finish().succeeds();
}

#[test]
fn nobody_waits_for_the_released_version_where_its_own_rules_keep_it_from_starting() {
    for (present, request) in [("use=12000", "-m 50%"), ("both-lists name=kwin_wayland context", "")] {
        let Some(host) = host(["24G"]) else { return skip(&format!("root and {RELEASED}")) };
        let _present = host.stranger(0, present);
        let _waiter = host.start_as(ALICE, &format!("released {request} true")).until_queued();
        host.start_as(BOB, &format!("gpurun --no-wait {request} true")).finish().succeeds();
    }
}

#[test]
fn the_released_version_does_not_keep_a_display_card_for_a_waiter_that_passes_it_over() {
    let Some(host) = host(["4G", "80G"]) else { return skip(&format!("root and {RELEASED}")) };
    let _busy = host.stranger(1, "use=70G");
    let _waiter = host.launch_as(ALICE, "").until_queued();
    host.start_as(BOB, "released --no-wait --only 0 true").finish().succeeds();
}

#[test]
fn the_released_version_does_not_wait_for_a_waiter_that_a_renderer_keeps_out() {
    let Some(host) = host(["24G"]) else { return skip(&format!("root and {RELEASED}")) };
    let _renderer = host.stranger(0, "graphics use=9G");
    let _waiter = host.launch_as(ALICE, "").until_queued();
    host.start_as(BOB, "released --no-wait -m 4G true").finish().succeeds();
}
