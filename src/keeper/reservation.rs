//! The post of `gpurun hold`: lends the memory to its owner's jobs, and takes it back after them.
//!
//! While nobody borrows, it has a context, without which `nvidia-smi` would not list it.

use std::time::Duration;

use super::awaited_job::Guest;
use super::cuda::{Failure, Kernel};
use super::held_gpu::Post;
use crate::grant::Id;
use crate::ledger::format::Kind;
use crate::ledger::{Claim, Ledger};
use crate::request::HoldMode;
use crate::sys::process::our_uid;
use crate::units::{Mib, Moment};

const WARM_EVERY: Duration = Duration::from_millis(500);
/// The context returns this long after a job, so that jobs in a row do not wait for it to go.
const RESPITE: Duration = Duration::from_secs(1);
/// The longest between readings of the ledger.
const REREAD: Duration = Duration::from_millis(200);

pub struct Reservation {
    post: Post,
    claim: Id,
    keep_warm: bool,
    has_context: bool,
    kernel: Option<Kernel>,
    next_warm: Moment,
    /// Guests from `pick`, whose claims may expire while they still work.
    picks: Vec<Id>,
}

impl Reservation {
    pub fn new(post: Post, claim: Id, keep_warm: bool) -> Self {
        Self { post, claim, keep_warm, has_context: false, kernel: None, next_warm: Moment(0), picks: Vec::new() }
    }

    pub fn run(mut self, ledger: &Ledger) -> ! {
        let (mut stamp, mut next_reading, mut alert_until, mut next_context) =
            (None, Moment(0), Moment(0), Moment::after(RESPITE));
        loop {
            // Sighted before the ledger is read, so the claim of any process in sight is known.
            let now = self.post.sight();
            if now.pids != self.post.last.pids {
                // A job's claim ends shortly after it leaves the GPU.
                alert_until = Moment::after(REREAD);
            }
            if std::mem::replace(&mut stamp, ledger.stamp()) != stamp
                || next_reading.has_passed()
                || !alert_until.has_passed()
            {
                self.post.claims().inspect(|claims| self.receive(claims));
                next_reading = Moment::after(REREAD);
            }
            let pause = self.post.serve(now);
            if !self.post.guests.is_empty() {
                self.shed_context();
                next_context = Moment::after(RESPITE);
            } else if !self.has_context && next_context.has_passed() {
                let _ = self.wear_context();
                next_context = Moment::after(RESPITE);
            } else if let Some(kernel) = self.kernel.as_ref().filter(|_| self.next_warm.has_passed()) {
                let _ = self.post.store.cuda.launch(kernel);
                self.next_warm = Moment::after(WARM_EVERY);
            }
            std::thread::sleep(pause);
        }
    }

    /// Brings the guests in line with the claims that draw on us.
    fn receive(&mut self, claims: &[Claim]) {
        let gpu = &self.post.store.unit.uuid;
        let borrowers = || {
            let ours = claims.iter().filter(|claim| claim.user == our_uid() && claim.record.kind != Kind::Gathering);
            ours.filter_map(|claim| Some((claim, claim.share_of(gpu)?.0)))
                .filter(|(_, share)| share.parent == Some(self.claim))
        };
        let Post { guests, last, store, .. } = &mut self.post;
        guests.retain(|guest| {
            borrowers().any(|(claim, _)| claim.id == guest.claim)
                || (guest.is_present && self.picks.contains(&guest.claim))
        });
        self.picks.retain(|&pick| guests.iter().any(|guest| guest.claim == pick));
        for (claim, share) in borrowers() {
            if guests.iter().all(|guest| guest.claim != claim.id) {
                let takes = if share.whole { store.amount } else { share.mib };
                guests.push(Guest::new(
                    claim.id,
                    claim.pid,
                    claim.record.hold.unwrap_or(HoldMode::UntilCuda),
                    takes,
                    last,
                ));
                self.picks.extend((claim.record.kind == Kind::Pick).then_some(claim.id));
            }
        }
    }

    pub fn wear_context(&mut self) -> Result<(), Failure> {
        // We mark and then read the ledger; a job claims and then reads the mark. So either we see
        // its claim, or it sees the mark and waits for the context to go.
        self.post.store.marks.set_context(true);
        self.post.claims().inspect(|claims| self.receive(claims));
        let store = &self.post.store;
        let free_before = store.free();
        let entered = self.post.guests.is_empty().then(|| store.cuda.enter(store.device));
        self.has_context = matches!(entered, Some(Ok(())));
        store.marks.set_context(self.has_context);
        if !self.has_context {
            return entered.and_then(Result::err).filter(|failure| !failure.is_contention()).map_or(Ok(()), Err);
        }
        let listed = store.unit.processes().into_iter().flatten().find(|process| process.pid == std::process::id());
        self.post.context = listed
            .and_then(|us| us.used)
            .map_or_else(|| (free_before - store.free()).min(Mib::GIB), |used| used - store.held());
        self.kernel = self.keep_warm.then(|| self.post.store.cuda.load_warm_kernel()).transpose()?;
        Ok(())
    }

    fn shed_context(&mut self) {
        if std::mem::take(&mut self.has_context) {
            self.kernel = None;
            let store = &self.post.store;
            if store.cuda.leave(store.device).is_err() {
                crate::sys::helper::exit();
            }
            self.post.context = Mib::ZERO;
            store.marks.set_context(false);
        }
    }
}
