//! What a keeper does on a guarded job's GPU between the job's calls.

use std::time::Duration;

use super::{GuardedGpu, HeldForJob, RELAXED, WATCHFUL};
use crate::keeper::awaited_job::GpuReading;
use crate::keeper::guarded::in_force::Protections;
use crate::keeper::guarded::neighbours::Provider;
use crate::keeper::guarded::unreached::Sighting;
use crate::keeper::held_gpu::ALERT;
use crate::keeper::pausing::shared::shared;
use crate::units::{Mib, Moment};

/// For this long after a change it is read at that shorter interval. A newcomer may wait for a reading that began
/// after its own, and the ledger's stamp is too coarse to show a second change.
const UNSETTLED: Duration = Duration::from_millis(250);
/// A job beyond its cap by this much, which a process has taken without asking, makes calls that the guard misreads.
const UNEXPLAINED: Mib = Mib::GIB;

impl GuardedGpu {
    /// Looks at the GPU, and returns when to do so again. During an exchange it only releases.
    pub fn review(&mut self, reading: Option<GpuReading>, is_busy: bool) -> Duration {
        self.last_review = Moment::now();
        if !shared().is_on_card() {
            self.processes.expect_absence();
            return self.holding.lend();
        }
        self.observe(reading.as_ref());
        self.note_use();
        self.growth.review(&self.neighbours);
        let (guarded, free) = (self.processes.pids(), self.free_by(reading.as_ref()));
        // A reading without a list stands for a job that may have come.
        let is_in_doubt = guarded.is_empty() && self.silence.is_long();
        let reading = reading.or_else(|| is_in_doubt.then(|| GpuReading { free, ..GpuReading::default() }));
        if let Some(now) = &reading {
            self.sighting = self.unreached.observe(now, &guarded, || self.neighbours.claims());
            self.report_in_force(now);
        }
        let mut shared = shared();
        shared.keep_only(&guarded);
        shared.has_escape =
            self.sighting == Sighting::Certain || (self.sighting == Sighting::Possible && !self.pids_are_ours);
        drop(shared);
        self.follow_provider();
        self.review_margin();
        // A process that escapes a cap must be noticed while it lives.
        let relaxed = if self.is_capped && guarded.is_empty() { WATCHFUL } else { RELAXED };
        if let HeldForJob::UntilArrival(gpu) = &mut self.holding {
            return if gpu.is_done() { relaxed } else { reading.map_or(WATCHFUL, |now| gpu.serve(now.with(&guarded))) };
        }
        let HeldForJob::Floor(floor) = &mut self.holding else { return relaxed };
        if self.sighting != Sighting::None || self.defers_to_provider {
            floor.release_all();
        } else if !is_busy {
            if guarded.is_empty() {
                floor.leave_room_to_start(free);
            }
            if floor.review(self.processes.usage(), free) {
                return Duration::ZERO;
            }
        }
        let is_changing_hands = self.defers_to_provider && self.provider != Some(Provider::Throughout);
        if guarded.is_empty() || is_changing_hands { ALERT } else { WATCHFUL }
    }

    fn report_in_force(&self, now: &GpuReading) {
        let is_far_over = self.is_capped && self.processes.total() > self.promise + UNEXPLAINED;
        let misread = self.processes.most_unasked().filter(|&(_, amount)| is_far_over && amount > UNEXPLAINED);
        self.in_force.report(
            self.position,
            Protections {
                floor: self.sighting == Sighting::None,
                cap: self.sighting != Sighting::Certain && misread.is_none(),
                escaped: self.unreached.escaped(now).or(misread.map(|(pid, _)| pid)),
            },
        );
    }

    pub(super) fn review_margin(&mut self) {
        let HeldForJob::Floor(floor) = &mut self.holding else { return };
        if self.provider == Some(Provider::Throughout) {
            return;
        }
        if self.neighbours.have_changed() {
            (self.next_margin, self.unsettled_until) = (Moment(0), Moment::after(UNSETTLED));
        }
        if self.next_margin.has_passed() {
            floor.fit_margin(self.processes.usage(), self.share.whole, || self.neighbours.room());
            self.next_margin = Moment::after(if self.unsettled_until.has_passed() { RELAXED } else { WATCHFUL / 2 });
        }
    }

    fn follow_provider(&mut self) {
        let has_come = self.processes.is_any_listed()
            || self.sighting != Sighting::None
            || (!self.pids_are_ours && !self.processes.pids().is_empty());
        self.defers_to_provider = match self.provider {
            None => false,
            Some(Provider::Throughout) => true,
            Some(Provider::WhileAbsent) if !has_come => true,
            Some(_) => self.defers_to_provider && (!has_come || self.neighbours.is_provider_holding()),
        };
    }
}
