//! Finds the claims that a launch runs under, by its environment and its ancestors.

use super::spec::ClaimSpec;
use crate::gpu::slurm;
use crate::grant::{CLAIM, Id};
use crate::ledger::Claim;
use crate::ledger::format::ClaimKind;
use crate::owners;
use crate::policy::enclosing;
use crate::sys::startup::variable;
use crate::sys::user::our_uid;

pub struct Enclosing<'a> {
    /// The one to draw on.
    pub parent: Option<&'a Claim>,
    /// The environment names it, or a claim that it is part of.
    pub is_named: bool,
    /// Those that last as long as one of our ancestors, innermost first.
    pub ancestors: Vec<&'a Claim>,
}

impl<'a> Enclosing<'a> {
    pub fn find(spec: &ClaimSpec<'_>, claims: &'a [Claim]) -> Self {
        // tmux and sbatch copy environments, so the variable alone proves nothing.
        let can_lend = |claim: &&Claim| {
            claim.user == our_uid()
                && matches!(claim.record.kind, ClaimKind::Job | ClaimKind::Pick)
                && slurm::job().is_none_or(|job| claim.record.slurm_job == Some(job))
                && !spec.encloses(claim, claims)
        };
        let lenders: Vec<&Claim> = claims.iter().filter(can_lend).collect();
        if lenders.is_empty() {
            return Self { parent: None, is_named: false, ancestors: Vec::new() };
        }
        let lender = |id: Id| lenders.iter().copied().find(|claim| claim.id == id);
        let named = variable(CLAIM).and_then(|id| lender(id.parse().ok()?));
        let ancestors: Vec<&Claim> = owners::held_by_ancestors(std::process::id(), claims).filter(can_lend).collect();
        let is_in_named = |claim: &&Claim| named.is_none_or(|named| enclosing::is_within(claim, named.id, claims));
        Self { parent: ancestors.iter().copied().find(is_in_named).or(named), is_named: named.is_some(), ancestors }
    }
}
