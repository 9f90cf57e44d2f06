//! One broker under one pattern: its feed, its books and its two processes.

use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use onceward_testkit::{Fact, History, Violation};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::Relays;
use super::pattern::Pattern;
use super::plan::Fault;
use super::table::Tally;
use crate::books::Books;
use crate::feed::{Broker, Feed, order};
use crate::outputs::Outputs;
use crate::process::Process;
use crate::servers::{AMQP, REDIS};
use crate::{eventually, fresh_name};

const LANES: usize = 500;
/// Past the default lease, Kafka's default session, and the time for which the other brokers hide a message.
const FREEZE: Duration = Duration::from_secs(17);
/// One order in ten fails half of its attempts.
const FAIL_NOW_AND_THEN: &str = "ALTER TABLE order_events ADD CHECK (
    message_id NOT LIKE '%7' OR random() < 0.5)";

pub(super) struct Row {
    pattern: Pattern,
    feed: Feed,
    books: Books,
    /// Where the effects are, if they are not the books' rows.
    outputs: Option<Outputs>,
    flags: Vec<String>,
    processes: Vec<Process>,
    /// The last release's program, once for each of the first processes that still runs it.
    released: Vec<PathBuf>,
    history: History,
    sent: usize,
    freezes: usize,
}

impl Row {
    pub(super) async fn start(
        broker: Broker,
        pattern: Pattern,
        relays: &Relays,
        released: Option<PathBuf>,
    ) -> Self {
        let (feed, history, out) = (Feed::new(broker, 4).await, History::new(), fresh_name());
        let books = if pattern == Pattern::MySql {
            Books::on_mysql().await
        } else {
            Books::on_postgres().await
        };
        let read = async |broker, field| {
            Some(Outputs::read(Feed::create(broker, &out, 1).await, field, history.clone()).await)
        };
        let database = format!("--database {} --concurrency 4", books.url);
        let (flags, outputs) = match pattern {
            Pattern::Transactional | Pattern::MySql => (database, None),
            Pattern::WaitingRoom => {
                books.execute(FAIL_NOW_AND_THEN).await;
                (
                    format!("{database} --max-attempts 1 --retry-later {}", ["1s"; 60].join(",")),
                    None,
                )
            }
            Pattern::Leased => (format!("{database} --redis {REDIS}"), None),
            Pattern::Outbox => (
                format!("{database} --amqp {AMQP} --ship-queue {out}"),
                read(Broker::Quorum, "orderMessageId").await,
            ),
            Pattern::KafkaTransaction => {
                (format!("--out-topic {out} --handler-ms 20"), read(broker, "messageId").await)
            }
            Pattern::CheckThenSet => {
                (format!("{database} --redis {REDIS} --handler-ms 20 --flaw check-then-set"), None)
            }
            Pattern::SetThenHandle => {
                (format!("{database} --redis {REDIS} --handler-ms 20 --flaw set-then-handle"), None)
            }
        };
        let mut flags = format!("--name {} {flags} {}", feed.name, feed.flags().join(" "));
        // The release loses messages in cooperative rebalances, so the manual allows no rolling upgrade under them.
        if released.is_some() && broker.is_kafka() {
            flags.push_str(" --kafka-option partition.assignment.strategy=range");
        }
        let flags = flags.split(' ').map(|flag| relays.reroute(flag)).collect();
        let mut row = Self {
            pattern,
            feed,
            books,
            outputs,
            flags,
            processes: Vec::new(),
            released: released.into_iter().flat_map(|program| vec![program; 2]).collect(),
            history,
            sent: 0,
            freezes: 0,
        };
        row.fill_up().await;
        row
    }

    async fn process(&self) -> Process {
        let released = self.released.get(self.processes.len()).and_then(|program| program.to_str());
        let program = match self.pattern {
            Pattern::Outbox => "orders-outbox",
            Pattern::KafkaTransaction => "orders-transform",
            pattern if pattern.is_control() => "flawed-worker",
            _ => "orders-mixed",
        };
        // Many that connect at once time each other out on two cores.
        static STARTING: Semaphore = Semaphore::const_new(3);
        let (_turn, deadline) = (STARTING.acquire().await, Instant::now() + crate::PATIENCE);
        loop {
            let mut process = Process::spawn(released.unwrap_or(program), &self.flags);
            let has_started = |process: &Process| process.log().contains("the consumer started");
            eventually("a process starts or ends", async || {
                has_started(&process) || process.has_exited()
            })
            .await;
            if has_started(&process) {
                return process;
            }
            // A server that is too slow at start-up ends the consumer, and a supervisor starts it again.
            let log = process.log();
            let is_time_out =
                ["timed out", "in time", "deadline"].iter().any(|words| log.contains(words));
            assert!(is_time_out && Instant::now() < deadline, "a process did not start:\n{log}");
        }
    }

    async fn progress(&self) -> i64 {
        match &self.outputs {
            Some(outputs) => outputs.count(),
            None => self.books.progress().await,
        }
    }

    async fn waiting(&self) -> i64 {
        match self.pattern {
            Pattern::WaitingRoom => {
                self.books.number("SELECT count(*) FROM onceward_waiting_messages").await
            }
            _ => 0,
        }
    }

    /// Waits until every order has had an effect.
    pub(super) async fn catch_up(&self) {
        let mut latest = (0, Instant::now());
        while !self.pattern.is_control() {
            assert!(latest.1.elapsed() < crate::PATIENCE, "{}", self.stuck());
            let progress = self.progress().await;
            if progress >= self.sent as i64
                && (self.outputs.is_some() || self.books.distinct().await >= self.sent as i64)
            {
                return;
            }
            if progress != latest.0 {
                latest = (progress, Instant::now());
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    fn is_ordered(&self) -> bool {
        self.feed.broker.keeps_order() && !self.pattern.is_control()
    }

    fn stuck(&self) -> String {
        let logs: Vec<_> = self.processes.iter().map(Process::log).collect();
        format!(
            "{:?} on {:?} is stuck:\n{}",
            self.pattern,
            self.feed.broker,
            logs.join("\nand the other:\n")
        )
    }

    pub(super) async fn fill_up(&mut self) {
        while self.processes.len() < 2 {
            self.processes.push(self.process().await);
        }
    }

    /// Sends new orders, one in ten of them twice, and returns as soon as work is under way.
    pub(super) async fn load(&mut self, usual: usize) {
        // Slow rows get fewer and fast rows more, since all share the machine. The controls need few to fail.
        let count = match (self.pattern, self.feed.broker) {
            (Pattern::KafkaTransaction, _) => usual * 4,
            (Pattern::CheckThenSet | Pattern::SetThenHandle, _) => 200,
            (Pattern::MySql | Pattern::Outbox | Pattern::WaitingRoom, _)
            | (_, Broker::RocketMq | Broker::RocketMqFifo | Broker::Sqs | Broker::SqsFifo) => {
                (usual / 8).max(200)
            }
            _ => usual,
        };
        let (before, mut envelopes) = (self.progress().await, Vec::new());
        // With no store, a resend is a new input.
        let drops_copies = self.pattern != Pattern::KafkaTransaction;
        for number in self.sent..self.sent + count {
            let lane = self.is_ordered().then(|| (number % LANES).to_string());
            self.history.record(format!("m-{number}"), Fact::Sent { lane });
            envelopes.extend(vec![
                order(number, number % LANES, 10_000);
                if number % 10 == 0 && drops_copies { 2 } else { 1 }
            ]);
        }
        self.sent += count;
        // The second half is sent once the consumers are seen to work, so that the fault meets it.
        let second_half = envelopes.split_off(envelopes.len() / 2);
        self.feed.send_until_confirmed(envelopes).await;
        let deadline = Instant::now() + crate::PATIENCE;
        while self.progress().await <= before {
            assert!(Instant::now() < deadline, "{}", self.stuck());
            sleep(Duration::from_millis(20)).await;
        }
        self.feed.send_until_confirmed(second_half).await;
    }

    /// Does what these faults do to processes. Those that are killed stay away until [`Self::fill_up`].
    pub(super) async fn suffer(&mut self, faults: &[Fault]) {
        for fault in faults {
            match fault {
                Fault::Kill => self.kill_both().await,
                // They have no time-outs.
                Fault::SilentConnections if self.pattern.is_control() => self.kill_both().await,
                Fault::Freeze => self.freeze_one().await,
                Fault::RebalanceStorm => self.churn().await,
                Fault::Upgrade => {
                    self.released.pop().expect("a process is left to upgrade");
                    self.processes.remove(self.released.len()).terminate().await;
                }
                _ => {}
            }
        }
    }

    async fn kill_both(&mut self) {
        join_all(self.processes.iter_mut().map(Process::kill)).await;
        self.processes.clear();
    }

    async fn freeze_one(&mut self) {
        // Each in turn, since only one may be a queue's active consumer.
        self.freezes += 1;
        let frozen = &mut self.processes[self.freezes % 2];
        frozen.signal(Signal::SIGSTOP);
        sleep(FREEZE).await;
        frozen.signal(Signal::SIGCONT);
    }

    /// Three members join and three leave, one straight after the other.
    async fn churn(&mut self) {
        for _ in 0..3 {
            self.processes.push(self.process().await);
            self.processes.remove(0).terminate().await;
        }
    }

    /// Runs until the broker has nothing left, even after the processes have given theirs back.
    pub(super) async fn drain(&mut self) {
        let deadline = Instant::now() + crate::PATIENCE;
        loop {
            let progress = self.progress().await;
            sleep(Duration::from_secs(2)).await;
            assert!(Instant::now() < deadline, "{}", self.stuck());
            if self.progress().await == progress
                && self.feed.backlog().await + self.waiting().await == 0
            {
                join_all(self.processes.iter_mut().map(Process::terminate)).await;
                self.processes.clear();
                if self.feed.backlog().await + self.waiting().await == 0 {
                    return;
                }
                self.fill_up().await;
            }
        }
    }

    pub(super) async fn tally(self, faults: usize) -> Tally {
        let elsewhere = History::new();
        self.books.tell(if self.outputs.is_some() { &elsewhere } else { &self.history }).await;
        elsewhere.one_effect_per_key().unwrap();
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
            reordered: self.is_ordered().then(|| count(self.history.lane_order())),
        }
    }
}
