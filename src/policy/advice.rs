//! What a waiter could ask for instead.

use itertools::Itertools;

use super::card::Card;
use super::input::PolicyInput;
use super::plan::Plan;
use super::verdict::Verdict;
use crate::units::Mib;

/// The whole GiB with which a launch that waits for idle GPUs would start now, if that is most of each card.
pub fn size_to_share(input: &PolicyInput<'_>, plan: &Plan, verdict: &Verdict) -> Option<Mib> {
    let (record, reason) = (&verdict.waiter.record, verdict.reason());
    let request = record.request.as_ref()?;
    let has_other_conditions = request.exclusive || request.max_util.is_some() || record.quota().is_some();
    if request.min_free.is_some() || has_other_conditions || record.parent.is_some() || reason.restraint.is_some() {
        return None;
    }
    let ahead = || plan.verdicts.iter().take_while(|it| it.id() != verdict.id());
    if verdict.takes_turn() || ahead().any(|it| it.keeps_gpus() || !it.waiter.record.closes.is_empty()) {
        return None;
    }
    let cards = Card::all(input);
    let shareable = reason.each.iter().map(|&(gpu, _)| &cards[gpu]).filter(|card| !card.gpu.is_single_process);
    let roomy = shareable.filter(|card| card.available().0 > card.gpu.memory.usable().0 / 2);
    let size = roomy.map(Card::available).sorted().rev().nth(reason.needed.checked_sub(1)?)?;
    Some(Mib(size.0 - size.0 % Mib::GIB.0)).filter(|&size| size > Mib::ZERO)
}
