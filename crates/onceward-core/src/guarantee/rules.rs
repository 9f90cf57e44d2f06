//! The failure rules that the guarantees share.

use std::time::Duration;

use super::attempt::Failure;
use super::{Job, Outcome};
use crate::Reason;
use crate::consumer::Settings;
use crate::dead_letter::Parking;
use crate::store::{Change, Claim, Claimed, Tally};

/// Being in flight at one crash is ordinary. At this many, the message may be the cause.
const INTERRUPTIONS_BEFORE_ISOLATION: u32 = 2;

/// Gives a claim back, with nothing to report.
pub(super) const UNUSED: Change = Change::Release { failure: None, outcome_unknown: false };

impl Job {
    pub(super) fn claim(&self, lease: Duration) -> Claim {
        Claim { alone: self.alone, ..self.identity.claim(self.owner, lease) }
    }

    /// The history and fencing token of a claim that was acquired, or else the job's outcome.
    pub(super) fn acquired(
        &self,
        answer: Option<Claimed>,
    ) -> Result<(Tally, Option<u64>), Outcome> {
        Err(match answer {
            Some(Claimed::Acquired { tally, fencing_token }) => return Ok((tally, fencing_token)),
            Some(Claimed::Busy) => Outcome::Busy,
            Some(Claimed::Done) => Outcome::Duplicate,
            // This replay has had its turn, and left a newer letter.
            Some(Claimed::Parked(_)) if self.identity.round > 0 => Outcome::Duplicate,
            Some(Claimed::Parked(tally)) => {
                let error = "a message with this id is among the dead letters";
                Outcome::Park(Parking::unrun(Reason::CopyOfParked, error, tally.round))
            }
            Some(Claimed::Conflict) => self.conflict(),
            None => Outcome::StoreDown,
        })
    }

    pub(super) fn conflict(&self) -> Outcome {
        let error = "this id was seen before with other content";
        Outcome::Park(Parking::unrun(Reason::Conflict, error, self.identity.round))
    }

    /// The outcome, if the message's history keeps it from running now.
    pub(super) fn barred_by(&self, tally: &Tally, settings: &Settings) -> Option<Outcome> {
        if tally.attempts() < settings.max_attempts {
            let is_suspect = tally.interruptions >= INTERRUPTIONS_BEFORE_ISOLATION;
            (is_suspect && !self.alone).then_some(Outcome::Isolate)
        } else if tally.crashes > 0 {
            Some(park(Reason::Crashed, "the process died while it ran only this message", tally))
        } else {
            Some(park(Reason::Failed, tally.last_error.as_deref().unwrap_or_default(), tally))
        }
    }

    /// Retries or parks, given the history before this failure.
    pub(super) fn after(&self, failure: Failure, tally: &Tally, settings: &Settings) -> Outcome {
        let Failure { reason, error, delay, .. } = failure;
        let attempts = tally.attempts().saturating_add(1);
        let is_hopeless = matches!(reason, Reason::Rejected | Reason::Undecodable);
        if is_hopeless || attempts >= settings.max_attempts {
            return Outcome::Park(Parking { reason, error, attempts, round: tally.round });
        }
        tracing::warn!(key = %self.identity.key, attempts, error, "an attempt failed");
        Outcome::Retry { attempts, delay }
    }

    /// The history of a message that the store was not asked about.
    pub(super) fn local_tally(&self) -> Tally {
        Tally { round: self.identity.round, failures: self.attempts, ..Tally::default() }
    }
}

impl Failure {
    pub(super) fn release(&self) -> Change {
        Change::Release { failure: Some(self.error.clone()), outcome_unknown: self.outcome_unknown }
    }
}

pub(super) fn park(reason: Reason, error: &str, tally: &Tally) -> Outcome {
    Outcome::Park(Parking {
        attempts: tally.attempts(),
        ..Parking::unrun(reason, error, tally.round)
    })
}
