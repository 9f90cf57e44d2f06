//! One broker under one pattern: its feed, its books and its two processes.

use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use onceward_testkit::conformance::SourceFixture;
use onceward_testkit::{Fact, History, Violation};
use tokio::time::{Instant, sleep};

use super::{Pattern, Relays, Tally};
use crate::books::Books;
use crate::feed::{Broker, Feed, order};
use crate::process::Process;
use crate::servers::REDIS;
use crate::{eventually, fresh_name};

const LANES: usize = 500;
/// Past the default lease and Kafka's default session.
const FREEZE: Duration = Duration::from_secs(12);

pub(super) struct Row {
    pub(super) pattern: Pattern,
    feed: Feed,
    books: Books,
    flags: Vec<String>,
    processes: Vec<Process>,
    history: History,
    sent: usize,
}

impl Row {
    pub(super) async fn start(broker: Broker, pattern: Pattern, relays: &Relays) -> Self {
        let (feed, books) =
            (Feed::create(broker, &fresh_name(), 8).await, Books::on_postgres().await);
        let own = [
            "--name",
            &feed.name,
            "--database",
            &books.url,
            "--concurrency",
            "8",
            "--handler-ms",
            "1",
        ];
        let pattern_flags: &[&str] = match pattern {
            Pattern::Transactional => &[],
            Pattern::Leased => &["--redis", REDIS],
            Pattern::CheckThenSet => &["--redis", REDIS, "--flaw", "check-then-set"],
            Pattern::SetThenHandle => &["--redis", REDIS, "--flaw", "set-then-handle"],
        };
        let feed_flags = feed.flags();
        let flags = own
            .into_iter()
            .chain(pattern_flags.iter().copied())
            .chain(feed_flags.iter().map(String::as_str));
        let flags = flags.map(|flag| relays.reroute(flag)).collect();
        let mut row = Self {
            pattern,
            feed,
            books,
            flags,
            processes: Vec::new(),
            history: History::new(),
            sent: 0,
        };
        row.fill_up().await;
        row
    }

    async fn process(&self) -> Process {
        Process::start(
            if self.pattern.is_control() { "flawed-worker" } else { "orders-mixed" },
            &self.flags,
        )
        .await
    }

    async fn fill_up(&mut self) {
        while self.processes.len() < 2 {
            self.processes.push(self.process().await);
        }
    }

    /// Sends new orders, one in ten of them twice, and returns as soon as work is under way.
    pub(super) async fn load(&mut self, count: usize) {
        let (before, mut envelopes) = (self.books.progress().await, Vec::new());
        for number in self.sent..self.sent + count {
            // Competing consumers of one queue promise no order.
            let is_ordered = self.feed.broker.is_kafka() && !self.pattern.is_control();
            let lane = is_ordered.then(|| (number % LANES).to_string());
            self.history.record(format!("m-{number}"), Fact::Sent { lane });
            envelopes.extend(vec![
                order(number, number % LANES, 1_000);
                if number % 10 == 0 { 2 } else { 1 }
            ]);
        }
        self.sent += count;
        // The second half is sent once the consumers are seen to work, so that the fault meets it.
        let second_half = envelopes.split_off(envelopes.len() / 2);
        self.feed.send(envelopes).await;
        eventually("work is under way", async || self.books.progress().await > before).await;
        self.feed.send(second_half).await;
    }

    pub(super) async fn kill_both(&mut self) {
        join_all(self.processes.iter_mut().map(Process::kill)).await;
        self.processes.clear();
        self.fill_up().await;
    }

    pub(super) async fn freeze_one(&mut self) {
        self.processes.rotate_left(1);
        self.processes[0].signal(Signal::SIGSTOP);
        sleep(FREEZE).await;
        self.processes[0].signal(Signal::SIGCONT);
    }

    /// Five members join and five leave, one straight after the other.
    pub(super) async fn churn(&mut self) {
        for _ in 0..5 {
            self.processes.push(self.process().await);
            self.processes.remove(0).terminate().await;
        }
    }

    /// Runs until the broker has nothing left, even after the processes have given theirs back.
    pub(super) async fn drain(&mut self) {
        let mut latest = (0, Instant::now());
        loop {
            sleep(Duration::from_secs(1)).await;
            let progress = self.books.progress().await;
            if progress != latest.0 {
                latest = (progress, Instant::now());
                continue;
            }
            assert!(
                latest.1.elapsed() < crate::PATIENCE,
                "the consumers are stuck:\n{}",
                self.processes[0].log()
            );
            let is_complete =
                self.pattern.is_control() || self.books.distinct().await == self.sent as i64;
            if self.feed.backlog().await == 0 && (is_complete || latest.1.elapsed() > 4 * FREEZE) {
                join_all(self.processes.iter_mut().map(Process::terminate)).await;
                self.processes.clear();
                if self.feed.backlog().await == 0 {
                    return;
                }
                self.fill_up().await;
            }
        }
    }

    pub(super) async fn tally(self, faults: usize) -> Tally {
        self.books.tell(&self.history).await;
        let count = |verdict: Result<(), Violation>| {
            verdict.map_or_else(|violation| violation.count, |()| 0)
        };
        Tally {
            broker: self.feed.broker,
            pattern: self.pattern,
            messages: self.sent,
            faults,
            lost: count(self.history.nothing_lost()),
            repeated: count(self.history.one_effect_per_key()),
            unflagged: count(self.history.repeats_were_flagged()),
            reordered: count(self.history.lane_order()),
        }
    }
}
