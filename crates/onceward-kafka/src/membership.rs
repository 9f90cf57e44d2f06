use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use onceward_core::source::{Event, Revocation};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use crate::assignment::Shared;
use crate::committer::Committer;
use crate::options::Complaints;
use crate::producer::Failure;

pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// Follows the group's rebalances. Its callbacks run inside `poll`.
pub(crate) struct Membership {
    shared: Arc<Shared>,
    committer: Committer,
    handover_timeout: Duration,
    /// From a commit inside a callback, which cannot seek back by itself.
    failure: Mutex<Option<Failure>>,
    pub(crate) complaints: Complaints,
}

impl Membership {
    pub(crate) fn new(
        shared: Arc<Shared>,
        committer: Committer,
        handover_timeout: Duration,
    ) -> Self {
        Self {
            shared,
            committer,
            handover_timeout,
            failure: Mutex::default(),
            complaints: Complaints::default(),
        }
    }

    pub(crate) fn commit(&self, consumer: &BaseConsumer<Self>) -> Result<(), Failure> {
        let earlier = self.failure().take();
        earlier.map_or_else(|| self.committer.commit(consumer, &self.shared), Err)
    }

    fn failure(&self) -> MutexGuard<'_, Option<Failure>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn assign(&self, consumer: &BaseConsumer<Self>, partitions: &TopicPartitionList) {
        let mut ends = partitions.clone();
        let ends = ends
            .set_all_offsets(Offset::End)
            .and_then(|()| consumer.offsets_for_times(ends, QUERY_TIMEOUT));
        let mut assignment = self.shared.lock();
        for element in partitions.elements() {
            let (topic, number) = (element.topic(), element.partition());
            let end = ends.as_ref().ok().and_then(|ends| ends.find_partition(topic, number));
            match end.map(|end| end.offset()) {
                Some(Offset::Offset(end)) => assignment.assign(topic, number, end),
                _ => assignment.assign(topic, number, i64::MAX),
            };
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
            let failure = self.commit(consumer).err();
            *self.failure() = failure;
        }
        self.shared.lock().partitions.retain(|stream, _| !streams.contains(stream));
    }
}

impl ClientContext for Membership {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.complaints.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.complaints.error(error, reason);
    }
}

impl ConsumerContext for Membership {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        match rebalance {
            Rebalance::Assign(partitions) if partitions.count() > 0 => {
                // A pause outlasts a revocation, and would keep a partition that returns silent.
                let _ = consumer.resume(partitions);
                self.assign(consumer, partitions);
            }
            Rebalance::Revoke(partitions) => self.hand_over(consumer, partitions),
            Rebalance::Assign(_) | Rebalance::Error(_) => {}
        }
    }

    fn commit_callback(&self, result: KafkaResult<()>, _offsets: &TopicPartitionList) {
        if let Err(error) = result {
            tracing::debug!(%error, "a commit failed; its messages may come again");
        }
    }
}
