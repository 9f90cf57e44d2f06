//! Inbox rows and the handlers' writes commit together, many messages at a time.

mod group;

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use self::group::{Group, Member};
use super::attempt::{Failure, Verdict};
use super::ledger::{STORE_TIMEOUT, warn_down};
use super::rules::UNUSED;
use super::{Capacity, Guarantee, Job, Ledger, Outcome, Report, Runner};
use crate::consumer::Settings;
use crate::store::{Admission, Entry, Fault, TransactionalStore};
use crate::{Codec, Error, Reason, TransactionalHandler};

const LARGEST_GROUP: usize = 256;
/// A group whose handlers turn out slow commits what it has after this long.
const LONGEST_GROUP: Duration = Duration::from_secs(1);

pub(crate) struct Transactional<T, C, H, S> {
    pub(crate) runner: Runner<T, C, H>,
    pub(crate) store: Arc<S>,
    pub(crate) ledger: Ledger,
}

/// Why a group did not commit.
enum Setback {
    Fault(Fault),
    /// A handler did not succeed.
    Handler(Verdict),
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

#[async_trait]
impl<T, C, H, S> Guarantee for Transactional<T, C, H, S>
where
    T: Send + 'static,
    C: Codec<T>,
    H: TransactionalHandler<T, S::Tx>,
    S: TransactionalStore,
{
    fn capacity(&self, settings: &Settings) -> Capacity {
        let connections = self.store.capacity().max(1);
        Capacity {
            groups: settings.concurrency.map_or(connections, |wanted| wanted.min(connections)),
            largest_group: if settings.group_commit { LARGEST_GROUP } else { 1 },
        }
    }

    async fn run(&self, jobs: Vec<Job>, cancel: &CancellationToken) -> Report {
        let mut group = Group { members: jobs.into_iter().map(|job| self.member(job)).collect() };
        let mut ran = Vec::new();
        let handler_time = match self.transact(&mut group, &mut ran, cancel).await {
            Ok(handler_time) => handler_time,
            Err(setback) => {
                self.recover(&mut group, &ran, setback).await;
                None
            }
        };
        self.release_claims(&mut group).await;
        let outcome =
            |member: Member<T>| (member.job.ticket, member.outcome.unwrap_or(Outcome::Returned));
        Report { outcomes: group.members.into_iter().map(outcome).collect(), handler_time }
    }
}

impl<T, C, H, S> Transactional<T, C, H, S>
where
    T: Send + 'static,
    C: Codec<T>,
    H: TransactionalHandler<T, S::Tx>,
    S: TransactionalStore,
{
    fn member(&self, mut job: Job) -> Member<T> {
        job.watched |= job.is_too_old(&self.runner.settings);
        let (message, outcome) = match self.runner.decode(&job) {
            Ok(message) => (Some(message), None),
            Err(parking) => (None, Some(Outcome::Park(parking))),
        };
        Member { job, message, claimed: None, admission: None, outcome }
    }

    /// Returns the mean handler time. `ran` gets the place of each member whose handler is called.
    async fn transact(
        &self,
        group: &mut Group<T>,
        ran: &mut Vec<usize>,
        cancel: &CancellationToken,
    ) -> Result<Option<Duration>, Setback> {
        let Some(mut tx) = self.admit(group).await? else { return Ok(None) };
        let started = Instant::now();
        for (place, member) in group.members.iter_mut().enumerate() {
            let Some(message) = member.message.take().filter(|_| member.outcome.is_none()) else {
                continue;
            };
            if cancel.is_cancelled() || (!ran.is_empty() && started.elapsed() > LONGEST_GROUP) {
                member.outcome = Some(Outcome::Returned);
                continue;
            }
            ran.push(place);
            let message = message.map(|message| message.after(member.tally().attempts()));
            let (runner, open) = (&self.runner, &mut tx);
            match runner
                .attempt(&member.job, message, cancel, |message| {
                    runner.handler.handle(message, open)
                })
                .await
            {
                Verdict::Applied => in_time(self.store.check(&mut tx)).await?,
                verdict => return Err(self.abandon(tx, verdict).await),
            }
        }
        let handler_time = started.elapsed().checked_div(ran.len().try_into().unwrap_or(u32::MAX));

        let finished = group.pending().filter(|member| member.claimed.is_some());
        let finished: Vec<_> = finished.map(|member| member.key()).collect();
        in_time(self.store.commit(tx, &group.unrun(), &finished)).await?;
        group.pending().for_each(|member| member.claimed = None);
        group.conclude_pending(&Outcome::Applied);
        Ok(handler_time)
    }

    /// Opens the transaction, if anything is left to run. Duplicates are weeded out before anyone
    /// is recorded, so that a replayed log costs no writes.
    async fn admit(&self, group: &mut Group<T>) -> Result<Option<S::Tx>, Fault> {
        let Some(tx) = self.begin(group).await? else { return Ok(None) };
        if !group.pending().any(|member| member.needs_claim()) {
            return Ok(Some(tx));
        }
        // The record must outlive a rollback, and a second connection could starve the pool.
        self.rollback(tx).await?;
        self.claim(group).await;
        let tx = self.begin(group).await?;
        for member in group.pending().filter(|member| member.needs_claim()) {
            member.outcome = Some(Outcome::Returned);
        }
        group.keep_lane_order();
        Ok(tx)
    }

    async fn begin(&self, group: &mut Group<T>) -> Result<Option<S::Tx>, Fault> {
        group.keep_lane_order();
        let entries: Vec<_> = group.pending().map(|member| member.entry()).collect();
        if entries.is_empty() {
            return Ok(None);
        }
        let (tx, admissions) = self.insert(&entries).await?;
        group.admit(admissions);
        group.keep_lane_order();
        if group.pending().next().is_none() {
            return self.rollback(tx).await.map(|()| None);
        }
        Ok(Some(tx))
    }

    async fn insert(&self, entries: &[Entry]) -> Result<(S::Tx, Vec<Admission>), Fault> {
        let (tx, admissions) =
            in_time(self.store.begin(entries, self.runner.settings.handler_timeout)).await?;
        if admissions.len() != entries.len() {
            return Err(unavailable("it gave the wrong number of answers"));
        }
        Ok((tx, admissions))
    }

    /// The inbox row is the lock, so these claims need no lease.
    async fn claim(&self, group: &mut Group<T>) {
        let members: Vec<_> = group.pending().filter(|member| member.needs_claim()).collect();
        let claims =
            members.iter().map(|member| self.ledger.claim(member.job.claim(Duration::ZERO)));
        let answers = join_all(claims.collect::<Vec<_>>()).await;
        for (member, answer) in members.into_iter().zip(answers) {
            match member.job.acquired(answer) {
                Ok((tally, _)) => {
                    member.outcome = member.job.barred_by(&tally, &self.runner.settings);
                    member.claimed = Some(tally);
                }
                Err(outcome) => member.outcome = Some(outcome),
            }
        }
    }

    async fn rollback(&self, tx: S::Tx) -> Result<(), Fault> {
        in_time(async { self.store.rollback(tx).await.map_err(Fault::Unavailable) }).await
    }

    /// Ends the transaction after a handler did not succeed, and finds who is to blame.
    async fn abandon(&self, tx: S::Tx, verdict: Verdict) -> Setback {
        let cause = match &verdict {
            // A statement may still be running, so the connection is given up instead.
            Verdict::Cancelled | Verdict::Failed(Failure { cause: None, .. }) => {
                return Setback::Handler(verdict);
            }
            Verdict::Failed(Failure { cause: Some(cause), .. }) => {
                Some(&**cause as &dyn std::error::Error)
            }
            _ => None,
        };
        let excuse = iter::successors(cause, |cause| cause.source())
            .find_map(|cause| self.store.excuse(cause));
        match self.rollback(tx).await.err().or(excuse) {
            Some(fault) => Setback::Fault(fault),
            None => Setback::Handler(verdict),
        }
    }

    /// Gives every member of a group that rolled back its outcome.
    async fn recover(&self, group: &mut Group<T>, ran: &[usize], setback: Setback) {
        let verdict = match setback {
            Setback::Handler(verdict) => verdict,
            Setback::Fault(Fault::AlreadyApplied) => Verdict::AlreadyApplied,
            Setback::Fault(Fault::Broken(error)) if !ran.is_empty() => {
                Verdict::Failed(Failure::new(Reason::Failed, &error.to_string()))
            }
            Setback::Fault(fault) => {
                return group.conclude_pending(&excused(&fault, group.members.len()));
            }
        };
        if let Some(&last) = ran.last() {
            let had_company =
                group.members.iter().filter(|member| member.admission.is_some()).count() > 1;
            let member = &mut group.members[last];
            member.outcome = Some(match verdict {
                Verdict::Applied | Verdict::Cancelled => Outcome::Returned,
                Verdict::DependencyDown => Outcome::DependencyDown,
                _ if had_company => Outcome::Separate,
                Verdict::AlreadyApplied => self.commit_row_alone(member).await,
                Verdict::Failed(failure) => self.charge(member, failure).await,
            });
        }
        group.conclude_pending(&Outcome::Regroup);
    }

    async fn commit_row_alone(&self, member: &mut Member<T>) -> Outcome {
        let (entry, key) = (member.entry(), member.key());
        let committed = async {
            let (tx, _) = self.insert(&[entry]).await?;
            in_time(self.store.commit(tx, &[], &[key])).await
        };
        if let Err(fault) = committed.await {
            return excused(&fault, 1);
        }
        member.claimed = None;
        Outcome::Duplicate
    }

    /// The store gets one try: if it is down, that is the likelier cause of the failure.
    async fn charge(&self, member: &mut Member<T>, failure: Failure) -> Outcome {
        // It was rolled back, however it ended.
        let failure = Failure { outcome_unknown: false, ..failure };
        let release = failure.release(&member.job.claim(Duration::ZERO));
        if self.ledger.try_update(release).await.is_none() {
            return Outcome::StoreDown;
        }
        let tally = member.tally();
        member.claimed = None;
        member.job.after(failure, &tally, &self.runner.settings)
    }

    /// A claim left standing would count as a crash. After an outage its owner asks again instead.
    async fn release_claims(&self, group: &mut Group<T>) {
        let standing = (group.members.iter()).filter(|member| {
            member.claimed.is_some() && !matches!(member.outcome, Some(Outcome::StoreDown))
        });
        let releases: Vec<_> =
            standing.map(|member| member.job.claim(Duration::ZERO).update(UNUSED)).collect();
        join_all(releases.into_iter().map(|release| self.ledger.update(release))).await;
    }
}

fn excused(fault: &Fault, group_size: usize) -> Outcome {
    match fault {
        Fault::Contended if group_size > 1 => Outcome::Contended,
        Fault::Contended | Fault::AlreadyApplied => Outcome::Busy,
        Fault::Unavailable(error) | Fault::Broken(error) => {
            warn_down(error);
            Outcome::StoreDown
        }
    }
}

fn unavailable(cause: &str) -> Fault {
    Fault::Unavailable(Error::backend("the inbox failed", cause))
}

async fn in_time<R>(call: impl Future<Output = Result<R, Fault>>) -> Result<R, Fault> {
    timeout(STORE_TIMEOUT, call)
        .await
        .unwrap_or_else(|_| Err(unavailable("it did not answer in time")))
}
