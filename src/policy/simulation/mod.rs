//! The policy over thousands of seeded workloads, judged by plain arithmetic of the tests' own.

mod world;

use std::collections::HashMap;

use self::world::{Job, LONGEST_JOB, Running, World};
use super::{Decision, Verdict};
use crate::grant::Id;
use crate::request::Request;
use crate::units::{Mib, Moment};

/// Whether `gpu` would meet the job's request if only the running jobs that `count` existed.
fn fits(world: &World, job: &Job, gpu: usize, counts: impl Fn(&Running) -> bool) -> bool {
    let tenants: Vec<_> =
        world.tenants(gpu).filter(|(running, _)| counts(running)).map(|(_, placement)| placement).collect();
    let taken = world.strangers[gpu].0 + tenants.iter().map(|placement| placement.mib.0).sum::<u64>();
    let needed = job.request.min_free.map_or(0, |size| size.on(world.sizes[gpu]).0);
    let is_shareable = !job.request.wants_idle() && tenants.iter().all(|placement| !placement.whole);
    job.allowed.contains(&gpu) && (taken == 0 || is_shareable) && taken + needed <= world.sizes[gpu].0
}

fn least(job: &Job) -> usize {
    job.request.count.bounds(job.allowed.len()).0
}

/// Calls `check` whenever nobody more can start.
fn run(mut world: World, mut check: impl FnMut(&mut World, &[Verdict])) {
    while world.advance() {
        let mut verdicts = world.plan();
        while world.start_one(&verdicts).is_some() {
            verdicts = world.plan();
        }
        check(&mut world, &verdicts);
    }
    assert!(world.waiting.is_empty(), "stuck on an empty machine: {:?}", world.waiting);
}

/// Strangers come into memory that is promised to nobody, and leave before the jobs run out.
fn stir_strangers(world: &mut World) {
    let gpu = world.random.usize(..world.sizes.len());
    let promised: Mib =
        world.tenants(gpu).map(|(_, placement)| if placement.whole { world.sizes[gpu] } else { placement.mib }).sum();
    world.strangers[gpu] = Mib(world.random.u64(..=(world.sizes[gpu] - promised).0) * world.random.u64(..2));
    if world.coming.len() <= 1 {
        world.strangers.fill(Mib::ZERO);
    }
}

#[test]
fn no_card_is_ever_promised_more_than_it_has() {
    let mut shared = 0;
    for seed in 0..1000 {
        run(World::random(seed), |world, _| {
            for gpu in 0..world.sizes.len() {
                let tenants: Vec<_> = world.tenants(gpu).collect();
                let promised: u64 = tenants.iter().map(|(_, placement)| placement.mib.0).sum();
                assert!(promised + world.strangers[gpu].0 <= world.sizes[gpu].0, "seed {seed}");
                for (Running { job, placements, .. }, placement) in &tenants {
                    assert!(job.allowed.contains(&gpu) && placements.len() >= least(job), "seed {seed}");
                    assert!(
                        job.request.min_free.is_none_or(|size| placement.mib >= size.on(world.sizes[gpu])),
                        "seed {seed}"
                    );
                    assert!(
                        !job.request.wants_idle() || (tenants.len() == 1 && world.strangers[gpu] == Mib::ZERO),
                        "seed {seed}"
                    );
                }
                shared += usize::from(tenants.len() > 1);
            }
            stir_strangers(world);
        });
    }
    assert!(shared > 1000, "the workloads must share cards");
}

#[test]
fn no_gpu_idles_unless_it_is_closed_for_a_waiter_that_was_overtaken() {
    let mut closures = 0;
    for seed in 1000..2000 {
        run(World::random(seed), |world, verdicts| {
            let mut closed: Vec<usize> = Vec::new();
            for verdict in verdicts {
                let job = world.waiting.iter().find(|job| job.ticket.id == verdict.waiter).unwrap();
                let Decision::Wait { closes, .. } = &verdict.decision else { unreachable!() };
                let open = |counts: &dyn Fn(&Running) -> bool| -> Vec<usize> {
                    (0..world.sizes.len())
                        .filter(|&gpu| !closed.contains(&gpu) && fits(world, job, gpu, counts))
                        .collect()
                };
                assert!(open(&|_| true).len() < least(job), "seed {seed}: {job:?} could start");
                let but_for_overtakers = open(&|running| running.place < verdict.place);
                assert_eq!(
                    closes.len(),
                    if but_for_overtakers.len() >= least(job) { least(job) } else { 0 },
                    "seed {seed}"
                );
                assert!(closes.iter().all(|gpu| but_for_overtakers.contains(gpu)), "seed {seed}");
                closed.extend(closes);
            }
            closures += closed.len();
            stir_strangers(world);
        });
    }
    assert!(closures > 1000, "the workloads must close GPUs");
}

/// The jobs ahead of it end within one job's time, and those that overtook meanwhile within another.
#[test]
fn the_first_in_the_queue_waits_for_one_generation_of_overtakers_at_most() {
    let mut overtaken = 0;
    for seed in 2000..3000 {
        let mut first_since: HashMap<Id, Moment> = HashMap::new();
        let mut starved_since: HashMap<Id, Moment> = HashMap::new();
        run(World::random(seed), |world, verdicts| {
            for running in &world.running {
                let waited = |since: &HashMap<Id, Moment>| {
                    since.get(&running.job.ticket.id).map(|&since| running.started - since)
                };
                assert!(
                    waited(&first_since) <= Some(LONGEST_JOB * 2) && waited(&starved_since) <= Some(LONGEST_JOB),
                    "seed {seed}"
                );
            }
            let Some(first) = verdicts.first() else { return };
            first_since.entry(first.waiter).or_insert(world.now);
            let job = world.waiting.iter().find(|job| job.ticket.id == first.waiter).unwrap();
            if (0..world.sizes.len())
                .filter(|&gpu| fits(world, job, gpu, |running| running.place < first.place))
                .count()
                >= least(job)
            {
                starved_since.entry(first.waiter).or_insert(world.now);
            }
        });
        overtaken += starved_since.len();
    }
    assert!(overtaken > 300, "the workloads must overtake");
}

#[test]
fn another_users_backlog_costs_at_most_one_of_their_jobs() {
    for seed in 3000..3500 {
        let mut started: Vec<Running> = Vec::new();
        let world = World::with_kinds(
            fastrand::Rng::with_seed(seed),
            vec![Mib(24_000)],
            &[(Request::default(), vec![0]), (Request::default(), vec![0])],
        );
        run(world, |world, _| {
            let is_new = |running: &&Running| started.last().is_none_or(|last| last.started != running.started);
            started.extend(world.running.first().filter(is_new).cloned());
        });
        assert_eq!(started.len(), 24);
        for (position, ours) in started.iter().enumerate() {
            let user = ours.job.ticket.user;
            let since_our_last = started[..position].iter().rev().take_while(|other| other.job.ticket.user != user);
            let mut ahead: Vec<u32> = since_our_last
                .filter(|other| other.started > ours.job.ticket.arrived)
                .map(|other| other.job.ticket.user)
                .collect();
            ahead.sort_unstable();
            assert!(ahead.windows(2).all(|pair| pair[0] != pair[1]), "seed {seed}");
            assert!(
                started[..position]
                    .iter()
                    .all(|other| other.job.ticket.user != user || other.job.ticket < ours.job.ticket),
                "seed {seed}"
            );
        }
    }
}
