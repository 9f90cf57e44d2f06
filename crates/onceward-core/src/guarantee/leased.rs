//! Claim, run while renewing the lease, then mark done.

use async_trait::async_trait;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::attempt::Verdict;
use super::rules::{UNUSED, park};
use super::{Guarantee, Job, Ledger, Outcome, Report, Runner};
use crate::store::{Change, Claim, Tally};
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
        let verdict = tokio::select! {
            // After a stall, the handler must not take another step on a lease that has run out.
            biased;
            () = self.keep_lease(&claim, asked) => None,
            verdict = attempt => Some(verdict),
        };

        let (change, outcome) = match verdict {
            Some(Verdict::Applied) => (Change::Complete, Outcome::Applied),
            Some(Verdict::AlreadyApplied) => (Change::Complete, Outcome::Duplicate),
            Some(Verdict::Failed(failure)) => {
                (failure.release(), job.after(failure, &tally, &runner.settings))
            }
            Some(Verdict::DependencyDown) => (UNUSED, Outcome::DependencyDown),
            Some(Verdict::Cancelled) => (CUT_OFF, Outcome::Returned),
            None => (CUT_OFF, Outcome::LeaseLost),
        };
        if ledger.update(claim.update(change)).await && !matches!(outcome, Outcome::LeaseLost) {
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

    /// Returns when the lease is lost. It counts from when a renewal was sent, which is no later
    /// than the store does.
    async fn keep_lease(&self, claim: &Claim, mut renewed: Instant) {
        loop {
            let deadline = renewed + claim.lease;
            sleep_until(renewed + claim.lease / 3).await;
            let renew = async {
                while Instant::now() < deadline {
                    let sent = Instant::now();
                    match self.ledger.try_update(claim.update(Change::Renew)).await {
                        Some(accepted) => return accepted.then_some(sent),
                        None => sleep(claim.lease / 20).await,
                    }
                }
                None
            };
            let Ok(Some(sent)) = timeout_at(deadline, renew).await else { return };
            renewed = sent;
        }
    }
}
