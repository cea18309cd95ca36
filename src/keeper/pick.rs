//! The keeper of a pick: it vouches for the claim, and watches its GPUs' load.

use std::path::Path;
use std::time::Duration;

use itertools::Itertools;

use super::driver;
use super::protocol::KeeperReply;
use super::watch::load::{LoadWatch, without_load};
use crate::debug::Logged;
use crate::grant::Id;
use crate::ledger::Ledger;
use crate::ledger::format::ClaimRecord;
use crate::sys::channel::Channel;
use crate::units::Moment;

/// How long the keeper may outlast a claim that was replaced or given back.
const RECHECK: Duration = Duration::from_secs(1);

/// Returns when the pick has ended.
pub(super) fn keep(claim: Id, record: ClaimRecord, ledger: &Path, channel: &Channel) {
    let Some(locks) = Ledger::open(ledger).logged().and_then(|ledger| ledger.keeper_locks(claim)) else { return };
    locks.vouch();
    locks.keep_filed();
    channel.send(&KeeperReply::Vouching);
    let gpus = record.gpus.into_iter().map(|share| share.uuid).collect_vec();
    LoadWatch::begin(locks.clone(), gpus.clone()).go_on_alone(move |last| {
        driver::for_routine(last).map(|driver| without_load(gpus.iter().filter_map(|gpu| driver.unit(gpu))))
    });
    let until = record.until.unwrap_or(Moment::NEVER);
    while record.holder.is_none_or(|holder| holder.is_alive()) && !until.has_passed() && !locks.is_withdrawn() {
        let next = Moment::after(RECHECK).min(until);
        match record.holder {
            Some(holder) => _ = holder.wait_for_exit(next),
            None => std::thread::sleep(next - Moment::now()),
        }
    }
    locks.unlock_all();
    locks.finish_usage();
}
