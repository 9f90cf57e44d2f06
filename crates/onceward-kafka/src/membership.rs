use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};

use onceward_core::Error;
use onceward_core::adapter::lock;
use onceward_core::source::{Event, Revocation};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use crate::assignment::Shared;
use crate::checkpoint::{self, Resume};
use crate::committer::Committer;
use crate::native;
use crate::offsets::Offsets;
use crate::options::{ClientLog, Options};
use crate::topic_ids::TopicIds;
use crate::transactor::Failure;

pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// A group's offsets cannot be read while a killed owner's transaction is open.
const OFFSETS_TIMEOUT: Duration = Duration::from_secs(30);

/// Follows the group's rebalances. Its callbacks run inside `poll`.
pub(crate) struct Membership {
    shared: Arc<Shared>,
    options: Options,
    handover_timeout: Duration,
    state: Mutex<State>,
    pub(crate) client_log: ClientLog,
}

/// Only the polling thread uses it, and never across a poll.
struct State {
    committer: Committer,
    ids: TopicIds,
    /// From a commit inside a callback, which cannot seek back by itself.
    failure: Option<Failure>,
    /// Why this member must leave, and a new one join.
    end: Option<Error>,
}

impl Membership {
    pub(crate) fn new(
        shared: Arc<Shared>,
        options: Options,
        committer: Committer,
        ids: TopicIds,
        handover_timeout: Duration,
    ) -> Self {
        let state = Mutex::new(State { committer, ids, failure: None, end: None });
        Self { shared, options, handover_timeout, state, client_log: ClientLog::default() }
    }

    pub(crate) fn commit(&self, consumer: &BaseConsumer<Self>) -> Result<(), Failure> {
        let State { committer, ids, failure, .. } = &mut *self.state();
        failure.take().map_or_else(|| committer.commit(consumer, ids), Err)
    }

    /// Fails if this member cannot go on. What it knows of the topics is then at most `max_age` old.
    pub(crate) fn check(&self, max_age: Duration) -> Result<(), Error> {
        let mut state = self.state();
        let replaced = state.ids.replaced(max_age);
        if let Some(topic) = replaced.first() {
            self.shared
                .end_streams(|partition| replaced.iter().any(|one| **one == *partition.topic));
            let what = format!("has a new topic in place of {topic:?}");
            return Err(self.options.error(&what, "the consumer joins again to read it"));
        }
        state.end.take().map_or(Ok(()), Err)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Also tells the client where to start, so that it cannot read another commit than we did.
    fn assign(
        &self,
        consumer: &BaseConsumer<Self>,
        partitions: &TopicPartitionList,
    ) -> Result<(), Error> {
        let unknown = |error| self.options.error("gave no offsets for the group", error);
        let commits = self.commits(consumer, partitions).map_err(unknown)?;
        let mut ends = partitions.clone();
        let ends = ends
            .set_all_offsets(Offset::End)
            .and_then(|()| consumer.offsets_for_times(ends, QUERY_TIMEOUT));
        self.check(Duration::ZERO)?;

        let (state, mut uncommitted) = (self.state(), Vec::new());
        let details = native::metadata(&commits).into_iter().zip(native::leader_epochs(&commits));
        for (commit, (metadata, epoch)) in commits.elements().iter().zip(details) {
            let (topic, number) = (commit.topic(), commit.partition());
            let end = ends.as_ref().ok().and_then(|ends| ends.find_partition(topic, number));
            let end = match end.map(|end| end.offset()) {
                Some(Offset::Offset(end)) => end,
                _ => i64::MAX,
            };
            let (start, offsets) = match commit.offset() {
                Offset::Offset(offset) => {
                    match checkpoint::read(offset, state.ids.of(topic), &metadata) {
                        Resume::Skipping(mut finished) => {
                            // A log that was cut gives those offsets to other records.
                            let is_cut = finished.last().is_some_and(|last| last.end > end);
                            finished.retain(|_| state.committer.keeps_finished() && !is_cut);
                            // A topic that is made anew counts its epochs anew.
                            let epoch = epoch.filter(|_| state.ids.of(topic).is_some());
                            let offsets = Offsets::resuming(offset, finished);
                            (commit.offset(), offsets.with_leader_epoch(epoch))
                        }
                        Resume::AtTheOffset => {
                            (commit.offset(), Offsets::resuming(offset, Vec::new()))
                        }
                        Resume::FromTheStart => {
                            tracing::warn!(
                                topic,
                                partition = number,
                                "the topic was made anew since the last commit, and is read from its start"
                            );
                            (Offset::Beginning, Offsets::default())
                        }
                    }
                }
                _ => {
                    uncommitted.extend((1..i64::MAX).contains(&end).then_some(topic.to_owned()));
                    (Offset::Invalid, Offsets::default())
                }
            };
            if let Some(mut entry) = partitions.find_partition(topic, number) {
                entry.set_offset(start).map_err(unknown)?;
            }
            self.shared.lock().assign(topic, number, end, offsets);
        }
        uncommitted.dedup();
        if !uncommitted.is_empty() {
            tracing::warn!(topics = ?uncommitted, "the group has no offset for some partitions: it is new to them, or its offsets have expired");
        }
        Ok(())
    }

    fn commits(
        &self,
        consumer: &BaseConsumer<Self>,
        partitions: &TopicPartitionList,
    ) -> KafkaResult<TopicPartitionList> {
        let deadline = Instant::now() + OFFSETS_TIMEOUT;
        loop {
            let commits = consumer.committed_offsets(partitions.clone(), QUERY_TIMEOUT);
            let commits = commits.and_then(|commits| {
                commits
                    .elements()
                    .iter()
                    .try_for_each(|commit| commit.error())
                    .map(|()| commits.clone())
            });
            if commits.is_ok() || Instant::now() >= deadline || self.shared.lock().is_closing {
                return commits;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Waits for running handlers, so that the next owner starts after them and repeats nothing.
    fn hand_over(&self, consumer: &BaseConsumer<Self>, partitions: &TopicPartitionList) {
        let (guard, stopped) = mpsc::channel::<()>();
        let mut streams = Vec::new();
        for element in partitions.elements() {
            let revoked = self.shared.lock().revoke(element.topic(), element.partition());
            if let Some(stream) = revoked {
                self.shared.report(Ok(Event::Revoked(Revocation::new(stream, guard.clone()))));
                streams.push(stream);
            }
        }
        drop(guard);
        if !consumer.assignment_lost() {
            if stopped.recv_timeout(self.handover_timeout) == Err(mpsc::RecvTimeoutError::Timeout) {
                tracing::warn!("handing partitions over while their handlers still run");
            }
            let State { committer, ids, failure, .. } = &mut *self.state();
            if failure.is_none() {
                *failure = committer.commit_last(consumer, ids, &streams).err();
            }
        }
        self.shared.lock().partitions.retain(|stream, _| !streams.contains(stream));
    }
}

impl ClientContext for Membership {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.client_log.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.client_log.error(error, reason);
    }
}

impl ConsumerContext for Membership {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        match rebalance {
            Rebalance::Assign(partitions) if partitions.count() > 0 => {
                // A pause outlasts a revocation, and would keep a partition that returns silent.
                let _ = consumer.resume(partitions);
                if let Err(error) = self.assign(consumer, partitions) {
                    self.state().end = Some(error);
                }
            }
            Rebalance::Revoke(partitions) => self.hand_over(consumer, partitions),
            Rebalance::Assign(_) | Rebalance::Error(_) => {}
        }
    }

    fn commit_callback(&self, result: KafkaResult<()>, offsets: &TopicPartitionList) {
        let results = offsets.elements().into_iter().map(|entry| entry.error()).chain([result]);
        let errors: Vec<_> = results.filter_map(|one| one.err()?.rdkafka_error_code()).collect();
        self.state().committer.answered(&errors);
    }
}
