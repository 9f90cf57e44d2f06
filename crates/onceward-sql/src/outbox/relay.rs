//! Moves an outbox's rows to a broker.
//!
//! Order does not rest on the lease, which only spares duplicates. Every relay reads from the oldest row
//! and sends a lane's next message only once the one before is confirmed. It keeps no cursor, since rows
//! do not commit in the order of their positions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward_core::store::{Change, Claim, Claimed, DedupStore, Owner};
use onceward_core::{Error, Key, Outgoing, Publisher};
use tokio::time::{Instant, sleep, timeout};

use super::refusals::{self, Refusal};
use super::row::{self, Pending};
use super::{Outbox, plain};
use crate::dialect::Database;
use crate::dialect::array;

const LEASE: Duration = Duration::from_secs(5);
const STANDBY_POLL: Duration = Duration::from_millis(500);
/// A wake-up can come before its commit, so the polls after one start short. Other processes' rows are found
/// by polling alone: PostgreSQL's `NOTIFY` would make all commits that enqueue take turns.
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(100);
/// How soon an operator's retry or skip is noticed.
const REFUSALS_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const BACKLOG_INTERVAL: Duration = Duration::from_secs(10);
/// Longer than any publisher waits for its confirms.
const STEP_TIMEOUT: Duration = Duration::from_secs(90);

pub(super) struct Relay<'a, DB: Database> {
    outbox: &'a Outbox<DB>,
    publisher: &'a dyn Publisher,
    lease: Claim,
    renewed: Option<Instant>,
    /// By position.
    refusals: BTreeMap<i64, Refusal>,
    refusals_read: Option<Instant>,
    /// In milliseconds since 1970.
    confirmed_at: u64,
    /// Those that took nothing lately, and when to try them again.
    pub(super) resting_destinations: BTreeMap<String, Instant>,
}

/// The positions that one step has tried.
#[derive(Default)]
struct Tried {
    sent: Vec<i64>,
    failed: Vec<i64>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Worked,
    Idle,
    Standby,
}

impl<'a, DB: Database> Relay<'a, DB> {
    pub(super) fn new(outbox: &'a Outbox<DB>, publisher: &'a dyn Publisher) -> Self {
        let lease = Claim::new(
            Key::new("onceward", "relay", outbox.name.as_bytes()),
            Owner::random(),
            LEASE,
            LEASE,
        );
        Self {
            outbox,
            publisher,
            lease,
            renewed: None,
            refusals: BTreeMap::new(),
            refusals_read: None,
            confirmed_at: 0,
            resting_destinations: BTreeMap::new(),
        }
    }

    pub(super) async fn run_until(mut self, shutdown: impl Future<Output = ()>) {
        tokio::select! {
            () = shutdown => {}
            () = show_backlog(self.outbox) => {}
            () = self.work() => {}
        }
        let release = self.lease.update(Change::Release { failure: None, outcome_unknown: false });
        // If this fails, the lease runs out by itself.
        let _ = timeout(RETRY_DELAY, self.outbox.store.update(&[release])).await;
    }

    async fn work(&mut self) {
        let mut poll = SHORTEST_POLL;
        loop {
            let step = timeout(STEP_TIMEOUT, self.step()).await;
            match step
                .unwrap_or_else(|elapsed| Err(Error::backend("a server did not answer", elapsed)))
            {
                Ok(Step::Worked) => poll = SHORTEST_POLL,
                Ok(Step::Idle) => poll = self.idle(poll).await,
                Ok(Step::Standby) => sleep(STANDBY_POLL).await,
                Err(error) => {
                    tracing::warn!(%error, "the relay failed; its messages stay in the outbox");
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    /// Waits for a wake-up, but no longer than `poll`. Returns the next poll.
    pub(super) async fn idle(&self, poll: Duration) -> Duration {
        let is_woken = timeout(poll, self.outbox.enqueued.notified()).await.is_ok();
        if is_woken { SHORTEST_POLL } else { LONGEST_POLL.min(poll * 2) }
    }

    pub(super) async fn step(&mut self) -> Result<Step, Error> {
        let store = &self.outbox.store;
        if self.renewed.is_none_or(|renewed| renewed.elapsed() > LEASE / 2) {
            let asked = Instant::now();
            let answers = store.claim(std::slice::from_ref(&self.lease)).await?;
            self.renewed = matches!(answers[..], [Claimed::Acquired { .. }]).then_some(asked);
        }
        if self.renewed.is_none() {
            self.refusals.clear();
            self.show_refusals();
            return Ok(Step::Standby);
        }
        let Outbox { name, ids, has_plain_rows, .. } = self.outbox;
        let has_adopted = *has_plain_rows
            && plain::adopt(store, name, ids)
                .await
                .map_err(|error| store.error("cannot move its plain rows", error))?;
        let pending =
            self.read().await.map_err(|error| store.error("cannot read its outbox", error))?;
        if pending.is_empty() {
            return Ok(if has_adopted { Step::Worked } else { Step::Idle });
        }
        let tried = self.send(pending).await;
        self.record(tried)
            .await
            .map_err(|error| store.error("cannot delete sent messages", error))?;
        Ok(Step::Worked)
    }

    async fn read(&mut self) -> sqlx::Result<Vec<Pending>> {
        let Outbox { store, name, .. } = self.outbox;
        let mut tx = store.reading().await?;
        if self.refusals_read.is_none_or(|then| then.elapsed() >= REFUSALS_INTERVAL) {
            self.refusals = refusals::read::<DB>(tx.conn()).await?;
            self.refusals.retain(|_, refusal| refusal.outbox == *name);
            self.refusals_read = Some(Instant::now());
            self.show_refusals();
        }
        let now = refusals::now();
        let waiting = self.refusals.values().filter(|refusal| refusal.is_waiting(now));
        let lanes = array(waiting.map(|refusal| &refusal.lane));
        self.resting_destinations.retain(|_, until| *until > Instant::now());
        let destinations = array(self.resting_destinations.keys());
        let rows = DB::outbox_rows(
            tx.conn(),
            DB::SQL.read_outbox,
            vec![name.clone(), lanes, destinations],
        )
        .await?;
        tx.commit().await.map(|()| rows.into_iter().map(row::read).collect())
    }

    /// Sends the head of each lane, then the next of each, and so on.
    async fn send(&mut self, mut pending: Vec<Pending>) -> Tried {
        let (deadline, mut tried) = (Instant::now() + LEASE / 4, Tried::default());
        while !pending.is_empty() && Instant::now() < deadline {
            let mut lanes = BTreeSet::new();
            let heads = pending.extract_if(.., |row| lanes.insert(row.lane.clone())).collect();
            // For each destination, its successes and its failures.
            let mut by_destination = BTreeMap::<_, (u32, u32)>::new();
            let mut failed_lanes = BTreeSet::new();
            for (number, call) in self.calls(heads).into_iter().enumerate() {
                // The new rows get a call, and so do those that have failed, however slow the others are.
                if number >= 2 && Instant::now() >= deadline {
                    break;
                }
                for (row, is_sent) in self.publish(call).await {
                    let (successes, failures) =
                        by_destination.entry(row.message.destination).or_default();
                    if is_sent {
                        *successes += 1;
                        tried.sent.push(row.position);
                    } else {
                        *failures += 1;
                        tried.failed.push(row.position);
                        failed_lanes.insert(row.lane);
                    }
                }
            }
            // A destination that is down could otherwise fill every read, and starve the rest.
            by_destination.retain(|_, (successes, failures)| *successes == 0 && *failures > 1);
            let again = Instant::now() + RETRY_DELAY / 2;
            self.resting_destinations.extend(by_destination.into_keys().map(|name| (name, again)));
            pending.retain(|row| !failed_lanes.contains(&row.lane));
        }
        tried
    }

    /// New rows go first and together. Those that have failed go apart from them, in ever smaller calls.
    fn calls(&self, heads: Vec<Pending>) -> Vec<Vec<Pending>> {
        let (mut calls, mut room) = (vec![Vec::new()], 0_usize);
        for row in heads {
            let Some(Refusal { call_size, .. }) = self.refusals.get(&row.position) else {
                calls[0].push(row);
                continue;
            };
            match calls.last_mut() {
                Some(call) if call.len() < room.min(*call_size) => {
                    room = room.min(*call_size);
                    call.push(row);
                }
                _ => {
                    room = *call_size;
                    calls.push(vec![row]);
                }
            }
        }
        calls
    }

    /// Says for each row whether the broker has confirmed it, and notes why not.
    async fn publish(&mut self, rows: Vec<Pending>) -> Vec<(Pending, bool)> {
        let whole = rows.iter().filter(|row| row.defect.is_none());
        let messages: Vec<Outgoing> = whole.map(|row| row.message.clone()).collect();
        let results =
            if messages.is_empty() { Vec::new() } else { self.publisher.publish(&messages).await };
        let mut results = results.into_iter();
        let error = |row: &Pending| {
            row.defect.clone().or_else(|| match results.next() {
                Some(result) => result.err().map(|error| error.to_string()),
                None => Some("the publisher gave no result".to_owned()),
            })
        };
        let errors: Vec<_> = rows.iter().map(error).collect();
        let failures = errors.iter().flatten().count();
        if failures < rows.len() {
            self.confirmed_at = refusals::now();
        }
        if let Some(error) = errors.iter().flatten().next() {
            tracing::warn!(
                failures,
                error,
                "messages were not published; see `onceward outbox list`"
            );
        }
        let note = |(row, error): (Pending, Option<String>)| {
            if let Some(error) = &error {
                let refusal = self.refusals.entry(row.position);
                let refusal = refusal.or_insert_with(|| Refusal::new(&self.outbox.name, &row));
                refusal.fail(error, failures, self.confirmed_at);
            }
            (row, error.is_none())
        };
        rows.into_iter().zip(errors).map(note).collect()
    }

    async fn record(&mut self, Tried { sent, failed }: Tried) -> sqlx::Result<()> {
        let mut tx = self.outbox.store.own_transaction().await?;
        DB::change(tx.conn(), DB::SQL.delete_outbox, Some(array(&sent))).await?;
        let mended: Vec<_> =
            sent.into_iter().filter(|position| self.refusals.remove(position).is_some()).collect();
        if !mended.is_empty() {
            refusals::delete::<DB>(tx.conn(), &mended).await?;
        }
        if !failed.is_empty() {
            let failed: Vec<_> =
                failed.iter().filter_map(|position| self.refusals.get(position)).collect();
            refusals::write::<DB>(tx.conn(), &failed).await?;
        }
        tx.commit().await
    }

    fn show_refusals(&self) {
        const NAME: &str = "onceward_outbox_refused_messages";
        metrics::describe_gauge!(NAME, "Their latest try failed, and they hold up their keys");
        metrics::gauge!(NAME, "outbox" => self.outbox.name.clone()).set(self.refusals.len() as f64);
    }
}

async fn show_backlog<DB: Database>(outbox: &Outbox<DB>) {
    const NAME: &str = "onceward_outbox_backlog_messages";
    metrics::describe_gauge!(NAME, "Committed, and not yet confirmed by a broker");
    loop {
        // The relay itself reports a database that is down.
        if let Ok(Ok(backlog)) = timeout(STEP_TIMEOUT, outbox.backlog()).await {
            metrics::gauge!(NAME, "outbox" => outbox.name.clone()).set(backlog as f64);
        }
        sleep(BACKLOG_INTERVAL).await;
    }
}
