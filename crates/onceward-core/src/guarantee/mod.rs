//! The guarantees: each takes messages that may start, runs the handler, and stores the outcome.

mod at_least_once;
mod at_most_once;
mod attempt;
mod lease;
mod leased;
mod ledger;
mod once;
mod rules;
mod transactional;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

pub(crate) use self::at_least_once::AtLeastOnce;
pub(crate) use self::at_most_once::AtMostOnce;
pub(crate) use self::attempt::Runner;
pub(crate) use self::leased::Leased;
pub(crate) use self::ledger::Ledger;
pub use self::once::{Once, Turn, run_once};
pub(crate) use self::transactional::Transactional;
use crate::consumer::Settings;
use crate::dead_letter::Parking;
use crate::message::{Arrival, Identity};
use crate::scheduler::Ticket;
use crate::store::Owner;

const DEFAULT_CONCURRENCY: usize = 256;

#[async_trait]
pub(crate) trait Guarantee: Send + Sync + 'static {
    fn capacity(&self, settings: &Settings) -> Capacity {
        Capacity { groups: settings.concurrency.unwrap_or(DEFAULT_CONCURRENCY), largest_group: 1 }
    }

    /// Runs one group, whose keys are distinct. Once `cancel` fires it winds up quickly.
    async fn run(&self, jobs: Vec<Job>, cancel: &CancellationToken) -> Report;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    /// How many groups run at once.
    pub(crate) groups: usize,
    pub(crate) largest_group: usize,
}

/// One run of one delivery.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) ticket: Ticket,
    pub(crate) arrival: Arc<Arrival>,
    pub(crate) identity: Arc<Identity>,
    pub(crate) owner: Owner,
    /// The failures that this process has seen, for want of a store that counts them.
    pub(crate) attempts: u32,
    /// Whether nothing else is running.
    pub(crate) alone: bool,
    /// Whether it may have been in flight at a crash.
    pub(crate) watched: bool,
    /// Whether others have succeeded since it reported a dependency down.
    pub(crate) dependency_is_up: bool,
}

#[derive(Debug)]
pub(crate) struct Report {
    /// One for each job, in order.
    pub(crate) outcomes: Vec<(Ticket, Outcome)>,
    /// The mean for a group that committed.
    pub(crate) handler_time: Option<Duration>,
}

impl Report {
    /// For guarantees whose messages share nothing.
    async fn of_each<F: Future<Output = Outcome>>(jobs: Vec<Job>, run: impl Fn(Job) -> F) -> Self {
        let mut outcomes = Vec::with_capacity(jobs.len());
        for job in jobs {
            outcomes.push((job.ticket, run(job).await));
        }
        Self { outcomes, handler_time: None }
    }
}

/// How a job ended. Only the first three are durable, and let a delivery be settled.
#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Applied,
    Duplicate,
    /// It failed under at most once.
    Dropped,
    Retry {
        attempts: u32,
        delay: Option<Duration>,
    },
    Park(Parking),
    /// Another owner has it.
    Busy,
    LeaseLost,
    /// It was in flight at several crashes, and must run with nothing beside it.
    Isolate,
    DependencyDown,
    StoreDown,
    /// Its group met a lock time-out or deadlock.
    Contended,
    /// Its group rolled back for another reason.
    Regroup,
    /// It failed in a group, so the fault may be the group's.
    Separate,
    /// It did not run, or was cancelled.
    Returned,
}
