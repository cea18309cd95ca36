//! Measures what a command and its descendants use of the host. Cached files do not count, since they make way.

use std::collections::HashMap;
use std::time::Duration;

use procfs::process::Process;

use crate::debug::Logged;
use crate::resources::{Cpus, HostUse, Resources};
use crate::sys::process::{self, Stat, processor_time};
use crate::units::{Mib, Moment};

/// Readings are a tenth of the job's age apart, within these limits, unless they cost too much.
const PAUSE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));
/// A job that has computed for less than this says nothing of its use of processors.
const LEAST_WORK: Duration = Duration::from_secs(1);

/// Readings and walks each take one part in this many of the job's time, beyond `ADVANCE`.
const THRIFT: u32 = 2500;
const ADVANCE: Duration = Duration::from_millis(30);
/// What it may cost to find out which pages of a GiB are shared.
const WALK: Duration = Duration::from_millis(40);

/// One process, with its resident bytes.
struct Member {
    process: Process,
    anonymous: u64,
    shared: u64,
    /// Its PID, and whether it is a fork that has not run a program of its own.
    key: (u32, bool),
    /// The most of its anonymous bytes that it can have from its parent.
    inherited: u64,
}

pub struct Meter {
    /// Its PID, and when it started.
    command: (u32, u64),
    began: Moment,
    peak: Mib,
    /// The processors' time that it has had, and what it had while it waited or was paused.
    work: Duration,
    earlier_work: Duration,
    /// The time between readings that no pause has touched.
    undisturbed: Duration,
    /// When it was last read, and how long it had been paused by then.
    last: (Moment, Duration),
    /// For each member, the part of its anonymous bytes that counts for its parent.
    counted_elsewhere: HashMap<(u32, bool), u64>,
    /// The bytes of shared memory, each counted once.
    shared: u64,
    /// This thread's time: in readings, in walks, and in all.
    readings: Duration,
    page_walks: Duration,
    accounted: Duration,
}

impl Meter {
    /// `None` where the process cannot be seen.
    pub fn of(command: u32) -> Option<Self> {
        let stat = process::stat(command)?;
        let (peak, work, counted_elsewhere, shared, readings, page_walks, accounted) = Default::default();
        let (command, began, earlier_work) = ((command, stat.started), Moment::now(), work_of(&stat));
        Some(Self {
            command,
            began,
            peak,
            work,
            earlier_work,
            undisturbed: Duration::ZERO,
            last: (began, Duration::ZERO),
            counted_elsewhere,
            shared,
            readings,
            page_walks,
            accounted,
        })
    }

    /// Waits until the next reading is due, in a thread that does nothing else. `None` once the command has ended.
    ///
    /// What a paused job has and does says nothing of its needs, since that includes the copy of its GPU memory.
    pub fn read(&mut self, time_paused: impl Fn() -> Duration) -> Option<HostUse> {
        let now = Moment::now();
        std::thread::sleep(((now - self.began) / 10).clamp(PAUSE.0, PAUSE.1).max(self.affords(self.readings) - now));
        let (pid, started) = self.command;
        process::stat(pid).filter(|stat| !stat.is_zombie && stat.started == started)?;
        let (mut members, work) = family(pid);
        let cost = self.cost();
        self.readings += cost;
        let ram = Mib::covering(self.bytes_of(&mut members));
        let (then, paused_then) = std::mem::replace(&mut self.last, (Moment::now(), time_paused()));
        if self.last.1 == paused_then {
            (self.peak, self.work) = (self.peak.max(ram), self.work.max(work.saturating_sub(self.earlier_work)));
            self.undisturbed += self.last.0 - then;
        } else {
            self.earlier_work = work.saturating_sub(self.work);
        }
        let busy = if self.work < LEAST_WORK { 0.0 } else { self.work.div_duration_f64(self.undisturbed) };
        let cpus = Cpus((busy * 20.0).round() as u64 * 50);
        Some(HostUse { ram_mib: ram, overall: Resources { ram: self.peak, cpus } })
    }

    fn affords(&self, cost: Duration) -> Moment {
        self.began + cost.saturating_sub(ADVANCE) * THRIFT
    }

    /// Of this thread, since the last call.
    fn cost(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.accounted, processor_time());
        self.accounted.saturating_sub(before)
    }

    fn bytes_of(&mut self, members: &mut [Member]) -> u64 {
        let sizes = || members.iter().map(|it| it.anonymous + it.shared);
        let (sum, largest) = (sizes().sum::<u64>(), sizes().max().unwrap_or(0));
        if sum - largest <= (largest / 16).max(Mib(16).bytes()) {
            return sum;
        } else if self.affords(self.page_walks + WALK.mul_f64(Mib::covering(sum).share_of(Mib::GIB))).has_passed() {
            self.walk_pages(members);
        }
        // Until the next walk, a fork is taken to share all that it has inherited.
        let elsewhere = |it: &Member| *self.counted_elsewhere.get(&it.key).unwrap_or(&it.inherited);
        self.counted_elsewhere = members.iter().map(|it| (it.key, elsewhere(it))).collect();
        let own = members.iter().map(|it| it.anonymous.saturating_sub(self.counted_elsewhere[&it.key]));
        let shared = members.iter().map(|it| it.shared).fold(self.shared, u64::max);
        (own.sum::<u64>() + shared).clamp(largest, sum)
    }

    fn walk_pages(&mut self, members: &mut [Member]) {
        self.shared = 0;
        for member in &*members {
            let rollup = member.process.smaps_rollup().logged().and_then(|it| it.memory_map_rollup.into_iter().next());
            let field = |key: &str| rollup.as_ref()?.extension.map.get(key).copied();
            let not_private = member.anonymous.saturating_sub(field("Private_Dirty").unwrap_or(0));
            self.counted_elsewhere.insert(member.key, not_private.min(member.inherited));
            self.shared += field("Pss_Shmem").unwrap_or(0);
        }
        // What a parent has let go of meanwhile has been seen as its child's own, and must not count for both.
        for member in members {
            let left = member.process.status().ok().and_then(|status| status.rssanon);
            member.anonymous = member.anonymous.min(left.unwrap_or(0) * 1024);
        }
        let cost = self.cost();
        self.page_walks += cost;
    }
}

/// With the processors' time that they have had. Any may end meanwhile.
fn family(command: u32) -> (Vec<Member>, Duration) {
    let (mut members, mut work, mut open) = (Vec::new(), Duration::ZERO, vec![(command, 0)]);
    while let Some((pid, parents)) = open.pop() {
        let Ok(process) = Process::new(pid as i32) else { continue };
        let (Some(stat), Ok(status)) = (process::stat(pid), process.status()) else { continue };
        work += work_of(&stat);
        let [anonymous, shared] = [status.rssanon, status.rssshmem].map(|kib| kib.unwrap_or(0) * 1024);
        open.extend(process::children(pid).into_iter().map(|child| (child, anonymous)));
        let inherited = if stat.is_fork { anonymous.min(parents) } else { 0 };
        members.push(Member { process, anonymous, shared, key: (pid, stat.is_fork), inherited });
    }
    (members, work)
}

fn work_of(stat: &Stat) -> Duration {
    Duration::from_millis(stat.work * 1000 / procfs::ticks_per_second().max(1))
}
