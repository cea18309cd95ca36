//! The same memory is never granted twice, and a claim lasts exactly as long as its command.

use crate::support::{Host, Job, can_unshare, skip, until};

#[test]
fn thirty_two_launches_at_once_run_two_to_a_card_fifty_times_over() {
    let host = Host::with_gpus(["24G"; 4]).instant();
    for round in 0..50 {
        let mut jobs: Vec<Job> = (0..32)
            .map(|_| host.start("gpurun -m 10G gpusim job devices say=running wait sleep=5 use=10G sleep=5"))
            .collect();
        until("each runs or waits", || jobs.iter().all(|job| job.is_running() || job.is_queued()));
        until("eight run", || jobs.iter().filter(|job| job.is_running()).count() >= 8);
        let mut cards: Vec<usize> = jobs.iter().filter(|job| job.is_running()).flat_map(Job::devices).collect();
        cards.sort();
        assert_eq!(cards, [0, 0, 1, 1, 2, 2, 3, 3], "round {round}");
        jobs.iter_mut().for_each(Job::release);
        jobs.into_iter().for_each(|job| drop(job.finish().succeeds()));
    }
    for gpu in 0..4 {
        assert_eq!((host.get(&format!("{gpu} ooms")), host.get(&format!("{gpu} most_contexts"))), (0, 2));
    }
}

#[test]
fn a_job_waits_for_a_stranger_to_exit_and_makes_no_context_meanwhile() {
    let host = Host::with_gpus(["24G"]);
    let stranger = host.stranger(0, "use=20G");
    let job = host.launch("-m 10G").until_says("GPU 0 has 3.5 GiB of 10 GiB available");
    assert_eq!((host.get("0 contexts"), host.get("0 free")), (1, 3616));
    stranger.finish();
    job.until_running();
}

#[test]
fn a_job_starts_when_a_live_process_frees_its_memory() {
    let host = Host::with_gpus(["24G"]);
    let stranger = host.start("gpusim job use=20G say=running wait free wait").until_running();
    let job = host.launch("-m 10G").until_queued();
    let _stranger = stranger.proceed();
    job.until_running();
}

#[test]
fn what_a_job_allocates_counts_once_and_a_strangers_memory_on_top() {
    let host = Host::with_gpus(["24G"]).instant();
    let job = host
        .start("gpurun -m 10G sh -c 'echo running; read x; gpusim job use=6G say=allocated wait; true'")
        .until_running();
    assert_eq!(host.available(), [24096 - 10240]);
    let _job = job.proceed().until_prints("allocated");
    // The driver lists all but 8 MiB of a process.
    assert_eq!(host.available(), [24096 - 10240 - 8]);
    let _stranger = host.stranger(0, "use=4G");
    assert_eq!(host.available(), [24096 - 10240 - 8 - 4096]);
}

#[test]
fn memory_of_a_daemonised_descendant_counts_once_too() {
    let host = Host::with_gpus(["24G"]).instant();
    let job = host.start(
        "gpurun -m 10G sh -c 'exec 3<&0; (gpusim job use=6G say=running wait <&3 &); echo orphaned; exec sleep 600'",
    );
    let _job = job.until_running().until_prints("orphaned");
    assert_eq!(host.available(), [24096 - 10240 - 8]);
}

#[test]
fn a_job_that_takes_more_than_it_asked_for_counts_with_what_it_takes() {
    let host = Host::with_gpus(["24G"]).instant();
    let _job = host.start("gpurun -m 2G gpusim job use=20G say=running wait").until_running();
    assert_eq!(host.available(), [24096 - 20480]);
}

#[test]
fn killing_the_owner_lets_the_next_job_start_though_it_stays_a_zombie() {
    let host = Host::with_gpus(["80G"]);
    let first = host.launch("-m 60G").until_running();
    let second = host.launch("-m 60G").until_queued();
    first.kill();
    second.until_running();
}

#[test]
fn the_same_holds_on_a_kernel_without_pidfds() {
    let host = Host::with_gpus(["80G"]);
    let launch = || host.start("gpusim old-kernel gpurun --hold -m 60G gpusim job close-all say=running wait");
    let first = launch().until_running();
    assert_eq!(host.get("0 free"), 81440 - 61440);
    let second = launch().until_queued();
    first.kill();
    second.until_running();
}

#[test]
fn a_claim_survives_a_job_that_closes_every_descriptor() {
    let host = Host::with_gpus(["24G"]);
    let job = host.start("gpurun gpusim job close-all say=running wait").until_running();
    assert_eq!(host.chosen("-m 1G"), None);
    job.finish();
    assert_eq!(host.chosen(""), Some(vec![0]));
}

#[test]
fn a_claim_survives_hidepid_even_with_its_descriptor_closed() {
    if !can_unshare() {
        return skip("root, to mount /proc");
    }
    let host = Host::with_gpus(["24G"]).shared();
    let job = host.start_as(61001, "gpurun gpusim job close-all say=running wait").until_running();
    let as_another = format!(
        "unshare --mount sh -c 'mount -t proc -o hidepid=2 proc /proc && exec setpriv --reuid 61002 --regid 61002 --clear-groups \
         sh -c \"test ! -e /proc/{} && gpurun --no-wait true\"'",
        job.pid()
    );
    host.run(&as_another).fails(124, "is claimed by");
    job.kill();
    host.run(&as_another).succeeds();
}

#[test]
fn claims_are_seen_both_ways_across_a_pid_namespace() {
    if !can_unshare() {
        return skip("root, for a PID namespace");
    }
    const CONTAINER: &str = "unshare --pid --fork --mount-proc --kill-child";
    let host = Host::with_gpus(["24G"]).instant();
    let outside = host.launch("").until_running();
    let inside = host.start(&format!("{CONTAINER} gpurun -m 20G gpusim job use=10G say=running wait")).until_queued();
    outside.finish();
    let inside = inside.until_running();
    assert_eq!(host.available(), [24096 - 20480 - 8]);
    let sibling = host.start(&format!("{CONTAINER} gpurun -m 5G echo running")).until_queued();
    inside.finish().succeeds();
    sibling.until_running();
}
