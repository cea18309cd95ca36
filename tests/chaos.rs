//! Random KILL, TERM, STOP and CONT cause no double grant, no stuck waiter and no claim left over.

use nix::sys::signal::Signal;

use crate::support::{Host, Job, eventually, is_root};

const AT_ONCE: usize = 24;

/// Each with the GiB that its job takes: all that it was promised, so a double grant runs one out of memory.
type Requests = [(&'static str, u32); 6];

const PLAIN: Requests = [("-m 6G", 6), ("-m 11G", 11), ("-m 17G", 17), ("", 23), ("-n 2 -m 8G", 8), ("-n 3", 23)];
const HELD: Requests = [
    ("--hold -m 6G", 6),
    ("-m 11G", 11),
    ("--hold=until-exec -m 7G", 7),
    ("--hold -n 2", 23),
    ("--hold=between-steps -n 3 -m 5G", 5),
    ("--hold -m 12G gpurun --hold -m 9G", 9),
];

fn chaos(host: Host, requests: Requests, seed: u64, launches: usize) {
    let host = if is_root() { host.shared() } else { host };
    let mut random = fastrand::Rng::with_seed(seed);
    let mut jobs: Vec<Job> = Vec::new();
    let mut stopped: Vec<u32> = Vec::new();
    let (mut launched, mut finished) = (0, 0);
    let mut reap = |jobs: &mut Vec<Job>| {
        for job in jobs.extract_if(.., |job| job.has_ended()) {
            let outcome = job.finish();
            assert!([0, -9, -15].contains(&outcome.code), "seed {seed}: {outcome:#?}");
            finished += usize::from(outcome.code == 0);
        }
    };
    while launched < launches {
        if jobs.len() < AT_ONCE {
            let (request, size) = requests[random.usize(..requests.len())];
            let command = format!(
                "gpurun {request} gpusim job sleep={} use={size}G sleep={}",
                random.u32(..10),
                random.u32(..15)
            );
            jobs.push(if is_root() { host.start_as(61001 + random.u32(..3), &command) } else { host.start(&command) });
            launched += 1;
        }
        // The newest are the likeliest to be caught in the middle of something.
        let victim = if random.bool() { jobs.last() } else { jobs.get(random.usize(..jobs.len())) }.unwrap();
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..8000)));
        match random.u32(..40) {
            0 => victim.signal(Signal::SIGKILL),
            1 => victim.signal(Signal::SIGTERM),
            2..5 => {
                victim.signal(Signal::SIGSTOP);
                stopped.push(victim.pid());
            }
            5..15 if !stopped.is_empty() => {
                let pid = stopped.swap_remove(random.usize(..stopped.len()));
                jobs.iter().filter(|job| job.pid() == pid).for_each(|job| job.signal(Signal::SIGCONT));
            }
            _ => {}
        }
        reap(&mut jobs);
    }
    jobs.iter().for_each(|job| job.signal(Signal::SIGCONT));
    let has_drained = eventually(|| {
        reap(&mut jobs);
        jobs.is_empty()
    });
    assert!(has_drained, "seed {seed}: stuck\n{}", host.run("gpurun status").stdout);
    println!("seed {seed}: {finished} of {launches} launches ran to their end");
    assert!(finished >= launches / 4);
    for gpu in 0..host.available().len() {
        assert_eq!(host.get(&format!("{gpu} ooms")), 0);
        host.until_free(gpu, |free| free == 24096);
    }
    assert_eq!(crate::hold::most_held(&host, 0) > 0, requests == HELD);
    let status = host.status();
    assert_eq!((status["claims"].as_array().unwrap().len(), status["queue"].as_array().unwrap().len()), (0, 0));
    assert!(host.available().iter().all(|&available| available == 24096));
}

#[test]
fn four_hundred_launches_come_through() {
    chaos(Host::with_gpus(["24G"; 4]).instant(), PLAIN, 1, 400);
}

#[test]
fn launches_that_hold_gather_and_nest_come_through() {
    chaos(crate::hold::patient_host(["24G"; 8]), HELD, 3, 40);
}

#[test]
#[ignore = "takes minutes"]
fn ten_thousand_launches_come_through() {
    chaos(Host::with_gpus(["24G"; 4]).instant(), PLAIN, 2, 10_000);
}
