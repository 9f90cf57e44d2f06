//! Claim, run while renewing the lease, then mark done.

use async_trait::async_trait;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::attempt::{Failure, Verdict};
use super::lease::{Lost, under_lease};
use super::rules::{UNUSED, park};
use super::{Guarantee, Job, Ledger, Outcome, Report, Runner};
use crate::store::{Change, Tally};
use crate::{Codec, Handler, Reason};

const CUT_OFF: Change = Change::Release { failure: None, outcome_unknown: true };

pub(crate) struct Leased<T, C, H> {
    pub(crate) runner: Runner<T, C, H>,
    pub(crate) ledger: Ledger,
}

#[async_trait]
impl<T: Send + 'static, C: Codec<T>, H: Handler<T>> Guarantee for Leased<T, C, H> {
    async fn run(&self, jobs: Vec<Job>, cancel: &CancellationToken) -> Report {
        Report::of_each(jobs, |job| self.run_one(job, cancel)).await
    }
}

impl<T: Send + 'static, C: Codec<T>, H: Handler<T>> Leased<T, C, H> {
    async fn run_one(&self, job: Job, cancel: &CancellationToken) -> Outcome {
        let Self { runner, ledger } = self;
        let message = match runner.decode(&job) {
            Ok(message) => message,
            Err(parking) => return Outcome::Park(parking),
        };
        let claim = job.claim(runner.settings.lease);
        let asked = Instant::now();
        let (tally, fencing_token) = match job.acquired(ledger.claim(claim.clone()).await) {
            Ok(acquired) => acquired,
            Err(outcome) => return outcome,
        };
        let is_too_late = cancel.is_cancelled() || asked.elapsed() >= claim.lease;
        if let Some(outcome) =
            self.barred(&job, &tally).or(is_too_late.then_some(Outcome::Returned))
        {
            ledger.update(claim.update(UNUSED)).await;
            return outcome;
        }

        let message = message.map(|message| message.leased(&tally, fencing_token));
        let attempt =
            runner.attempt(&job, message, cancel, |message| runner.handler.handle(message));
        let renew = || ledger.try_update(claim.update(Change::Renew));
        let verdict = match under_lease(claim.lease, asked, renew, attempt).await {
            Ok(verdict) => Some(verdict),
            // If this spent no attempt, a handler that blocks its thread would repeat for ever.
            Err(Lost::Unattended) => Some(Verdict::Failed(Failure::new(
                Reason::TimedOut,
                "the handler blocked its thread, or the process was frozen, for longer than the lease",
            ))),
            Err(Lost::NotRenewed) => None,
        };

        let (update, outcome) = match verdict {
            Some(Verdict::Applied) => (claim.update(Change::Complete), Outcome::Applied),
            Some(Verdict::AlreadyApplied) => (claim.update(Change::Complete), Outcome::Duplicate),
            Some(Verdict::Failed(failure)) => {
                (failure.release(&claim), job.after(failure, &tally, &runner.settings))
            }
            Some(Verdict::DependencyDown) => (claim.update(UNUSED), Outcome::DependencyDown),
            Some(Verdict::Cancelled) => (claim.update(CUT_OFF), Outcome::Returned),
            None => (claim.update(CUT_OFF), Outcome::LeaseLost),
        };
        if ledger.update(update).await && !matches!(outcome, Outcome::LeaseLost) {
            return outcome;
        }
        tracing::warn!(key = %claim.key, "a lease was lost; the next attempt's outcome is unknown");
        Outcome::LeaseLost
    }

    fn barred(&self, job: &Job, tally: &Tally) -> Option<Outcome> {
        let settings = &self.runner.settings;
        // Replaying such a letter is the operator's decision to risk one more attempt.
        let is_fresh_replay = tally.round > 0 && tally.attempts() == 0 && tally.interruptions == 0;
        if settings.park_unknown_outcomes && tally.outcome_unknown && !is_fresh_replay {
            let error = "an earlier attempt was cut off, and may have had its effect";
            return Some(park(Reason::OutcomeUnknown, error, tally));
        }
        job.barred_by(tally, settings)
    }
}
