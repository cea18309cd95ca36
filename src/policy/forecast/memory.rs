//! The GPUs of an imagined future. A claim has no processes there, only a share, so its memory ends with it.

use super::queue::Unknowns;
use crate::gpu::{Process, Snapshot};
use crate::grant::Id;
use crate::ledger::Claim;
use crate::policy::card::{Card, CardClaim};
use crate::policy::input::PolicyInput;
use crate::units::Mib;

/// What the driver may keep for a job's contexts without listing it.
const UNLISTED: Mib = Mib(64);

pub struct FutureMemory {
    pub snapshot: Snapshot,
    /// Memory that nothing explains but a claim, with that claim and the GPU.
    leftovers: Vec<(Id, usize, Mib)>,
    /// For each GPU.
    has_strangers: Vec<bool>,
}

impl FutureMemory {
    /// Raises each of `claims` to what its job really takes.
    pub fn new(input: &PolicyInput<'_>, claims: &mut [Claim], unknowns: Unknowns) -> Self {
        let mut memory = Self { snapshot: input.snapshot.clone(), leftovers: Vec::new(), has_strangers: Vec::new() };
        for (gpu, card) in Card::all(input).iter().enumerate() {
            for claim in claims.iter_mut() {
                let Some(on_card) = card.position(claim.id).map(|position| &card.claims()[position]) else { continue };
                let shares = claim.record.gpus.iter_mut().filter(|share| share.uuid == card.gpu.uuid);
                shares.for_each(|share| share.mib = share.mib.max(on_card.used).max(on_card.held));
            }
            memory.leave_strangers(gpu, card, input, unknowns);
        }
        claims.iter_mut().for_each(|claim| claim.kept.clear());
        memory
    }

    fn leave_strangers(&mut self, gpu: usize, card: &Card<'_>, input: &PolicyInput<'_>, unknowns: Unknowns) {
        // Where the driver's PIDs are the host's, the jobs themselves are listed as strangers.
        let occupants =
            if input.snapshot.pids_are_ours || card.claims().is_empty() { &card.occupants[..] } else { &[] };
        let in_occupants: Mib = occupants.iter().map(|&(_, used)| used).sum();
        let is_hidden = |claim: &CardClaim| {
            !input.snapshot.pids_are_ours || input.entries.claim(claim.id).is_some_and(|claim| claim.pid.is_none())
        };
        let mut unexplained = card.strangers - card.harmless - in_occupants;
        for claim in card.claims() {
            let unseen = if is_hidden(claim) { claim.promise - claim.used - claim.held } else { Mib::ZERO };
            let part = unexplained.min(unseen + UNLISTED);
            self.leftovers.push((claim.id, gpu, part));
            unexplained = unexplained - part;
        }
        self.has_strangers.push(!occupants.is_empty() || unexplained > UNLISTED);

        let (staying, gone) = match unknowns {
            Unknowns::Stay => (occupants, Mib::ZERO),
            Unknowns::Leave => (&[][..], in_occupants + unexplained),
        };
        let is_among = |all: &[(u32, Mib)], process: &Process| all.iter().any(|&(pid, _)| pid == process.pid);
        let unclaimed = card.gpu.listed().iter().zip(&card.attributed).filter(|(_, claim)| claim.is_none());
        let stays = |process: &&Process| is_among(staying, process) || !is_among(&card.occupants, process);
        let imagined = &mut self.snapshot.gpus[gpu];
        imagined.processes = Some(unclaimed.map(|(process, _)| process).filter(stays).cloned().collect());
        imagined.memory.free = imagined.memory.usable() - (card.strangers - gone);
    }

    pub fn has_strangers(&self) -> bool {
        self.has_strangers.contains(&true)
    }

    pub fn release(&mut self, claim: Id) {
        for (_, gpu, amount) in self.leftovers.extract_if(.., |(id, ..)| *id == claim) {
            let memory = &mut self.snapshot.gpus[gpu].memory;
            memory.free = memory.free + amount;
        }
    }

    /// Nobody knows a future load, so whatever is on a GPU counts as loading it fully.
    pub fn set_loads(&mut self, claims: &[Claim]) {
        for (gpu, &has_strangers) in self.snapshot.gpus.iter_mut().zip(&self.has_strangers) {
            let is_used = has_strangers || claims.iter().any(|claim| claim.share_of(&gpu.uuid).is_some());
            gpu.load = Some(if is_used { 100 } else { 0 });
        }
    }
}
