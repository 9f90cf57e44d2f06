//! Moves an outbox's rows to a broker.
//!
//! Order does not rest on the lease, which only spares duplicates. Every relay reads from the oldest row
//! and sends a lane's next message only once the one before is confirmed. It keeps no cursor, since rows
//! do not commit in the order of their positions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use onceward_core::store::{Change, Claim, Claimed, DedupStore, Owner};
use onceward_core::{Error, Key, Publisher};
use tokio::time::{Instant, sleep, timeout};

use super::Outbox;
use super::row::{self, Pending};
use crate::Database;
use crate::dialect::array;

const LEASE: Duration = Duration::from_secs(5);
const STANDBY_POLL: Duration = Duration::from_millis(500);
/// A wake-up can come before its commit, so the polls after one start short.
const IDLE_POLLS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));
const RETRY_DELAY: Duration = Duration::from_secs(1);
const BACKLOG_INTERVAL: Duration = Duration::from_secs(10);
/// Longer than any publisher waits for its confirms.
const STEP_TIMEOUT: Duration = Duration::from_secs(90);

pub(super) struct Relay<'a, DB: Database> {
    outbox: &'a Outbox<DB>,
    publisher: &'a dyn Publisher,
    lease: Claim,
    renewed: Option<Instant>,
    /// What failed lately, and when to try it again.
    resting_lanes: BTreeMap<String, Instant>,
    resting_destinations: BTreeMap<String, Instant>,
}

enum Step {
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
            resting_lanes: BTreeMap::new(),
            resting_destinations: BTreeMap::new(),
        }
    }

    pub(super) async fn run_until(mut self, shutdown: impl Future<Output = ()>) {
        let Outbox { store, enqueued, .. } = self.outbox;
        let listen = async {
            while let Err(error) = DB::listen(&store.pool, || enqueued.notify_one()).await {
                tracing::warn!(%error, "the relay cannot listen for commits, and polls meanwhile");
                sleep(LEASE).await;
            }
        };
        tokio::select! {
            () = shutdown => {}
            () = listen => {}
            () = show_backlog(self.outbox) => {}
            () = self.work() => {}
        }
        let release = self.lease.update(Change::Release { failure: None, outcome_unknown: false });
        // If this fails, the lease runs out by itself.
        let _ = timeout(RETRY_DELAY, store.update(&[release])).await;
    }

    async fn work(&mut self) {
        let (shortest, longest) = IDLE_POLLS;
        let mut poll = shortest;
        loop {
            let step = timeout(STEP_TIMEOUT, self.step()).await;
            match step
                .unwrap_or_else(|elapsed| Err(Error::backend("a server did not answer", elapsed)))
            {
                Ok(Step::Worked) => poll = shortest,
                Ok(Step::Idle) => {
                    let is_woken = timeout(poll, self.outbox.enqueued.notified()).await.is_ok();
                    poll = if is_woken { shortest } else { longest.min(poll * 2) };
                }
                Ok(Step::Standby) => sleep(STANDBY_POLL).await,
                Err(error) => {
                    tracing::warn!(%error, "the relay failed; its messages stay in the outbox");
                    sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    async fn step(&mut self) -> Result<Step, Error> {
        let store = &self.outbox.store;
        if self.renewed.is_none_or(|renewed| renewed.elapsed() > LEASE / 2) {
            let asked = Instant::now();
            let answers = store.claim(std::slice::from_ref(&self.lease)).await?;
            self.renewed = matches!(answers[..], [Claimed::Acquired { .. }]).then_some(asked);
        }
        if self.renewed.is_none() {
            return Ok(Step::Standby);
        }
        let pending =
            self.read().await.map_err(|error| store.error("cannot read its outbox", error))?;
        if pending.is_empty() {
            return Ok(Step::Idle);
        }
        let sent = self.send(pending).await;
        self.delete(sent)
            .await
            .map_err(|error| store.error("cannot delete sent messages", error))?;
        Ok(Step::Worked)
    }

    async fn read(&mut self) -> sqlx::Result<Vec<Pending>> {
        let now = Instant::now();
        let [lanes, destinations] =
            [&mut self.resting_lanes, &mut self.resting_destinations].map(|resting| {
                resting.retain(|_, until| *until > now);
                array(resting.keys())
            });
        let mut conn = self.outbox.store.pool.acquire().await?;
        let rows =
            DB::read_outbox(&mut conn, [self.outbox.name.clone(), lanes, destinations]).await?;
        rows.into_iter().map(row::read).collect()
    }

    /// Sends in waves that hold one message of each lane. Returns the positions that were confirmed.
    async fn send(&mut self, mut pending: Vec<Pending>) -> Vec<i64> {
        let (started, mut sent) = (Instant::now(), Vec::new());
        while !pending.is_empty() && started.elapsed() < LEASE / 4 {
            let mut lanes = BTreeSet::new();
            let wave = pending.extract_if(.., |row| lanes.insert(row.lane.clone()));
            let (rows, messages): (Vec<_>, Vec<_>) =
                wave.map(|row| ((row.position, row.lane), row.message)).unzip();
            let mut results = self.publisher.publish(&messages).await.into_iter();

            // For each destination: its successes, its failures and the last error.
            let mut by_destination = BTreeMap::<_, (u32, u32, Option<Error>)>::new();
            let again = Instant::now() + RETRY_DELAY.max(started.elapsed());
            for ((position, lane), message) in rows.into_iter().zip(messages) {
                let (successes, failures, error) =
                    by_destination.entry(message.destination).or_default();
                match results.next() {
                    Some(Ok(())) => {
                        *successes += 1;
                        sent.push(position);
                    }
                    failure => {
                        (*failures, *error) = (*failures + 1, failure.and_then(Result::err));
                        self.resting_lanes.insert(lane, again);
                    }
                }
            }
            for (destination, (successes, failures, error)) in by_destination {
                if let Some(error) = error {
                    tracing::warn!(failures, %error, "messages were not published, and stay in the outbox");
                }
                // A destination that is down could otherwise fill every batch, and starve the rest.
                if successes == 0 && failures > 1 {
                    self.resting_destinations.insert(destination, again - RETRY_DELAY / 2);
                }
            }
            pending.retain(|row| !self.resting_lanes.contains_key(&row.lane));
        }
        sent
    }

    async fn delete(&self, positions: Vec<i64>) -> sqlx::Result<()> {
        let mut tx = self.outbox.store.transaction(DB::SQL.begin.to_owned()).await?;
        DB::change(tx.conn(), DB::SQL.delete_outbox, Some(array(positions))).await?;
        tx.commit().await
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
