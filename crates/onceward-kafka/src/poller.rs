//! Polls the consumer on a thread of its own, so that group membership never depends on handlers,
//! and a rebalance can wait for them without blocking the runtime.

use std::sync::{Arc, PoisonError, mpsc};
use std::time::{Duration, Instant};

use onceward_core::Error;
use onceward_core::source::{Event, Revocation};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};

use crate::assignment::{Partition, Shared};
use crate::options::Complaints;
use crate::{KafkaSource, record};

const TICK: Duration = Duration::from_millis(50);
/// A pause throws away what was prefetched, so a full partition gets this long to drain first.
const PATIENCE: Duration = Duration::from_millis(300);
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Poller {
    consumer: BaseConsumer<Membership>,
    shared: Arc<Shared>,
    source: KafkaSource,
    is_connected: bool,
}

impl Poller {
    pub(crate) fn join(
        source: KafkaSource,
        group: &str,
        topics: &[&str],
        shared: Arc<Shared>,
    ) -> Result<Self, Error> {
        let membership = Membership {
            shared: shared.clone(),
            handover_timeout: source.handover_timeout,
            complaints: Complaints::default(),
        };
        let options = &source.options;
        let consumer: BaseConsumer<_> = options
            .consumer(group)
            .create_with_context(membership)
            .map_err(|error| options.creation_error(error))?;
        consumer
            .subscribe(topics)
            .map_err(|error| options.error("refused the subscription", error))?;
        Ok(Self { consumer, shared, source, is_connected: true })
    }

    /// Dropping the consumer at the end commits the stored offsets and leaves the group.
    pub(crate) fn run(mut self) {
        while !self.shared.lock().is_closing {
            let tick_ends = Instant::now() + TICK;
            while let Some(left) = tick_ends.checked_duration_since(Instant::now()) {
                let polled = self
                    .consumer
                    .poll(left)
                    .map(|polled| polled.map(|message| self.enqueue(&message)));
                if let Some(Err(error)) = polled {
                    self.judge(error);
                }
            }
            store_offsets(&self.consumer, &self.shared);
            self.resume_drained();
            self.probe();
        }
    }

    fn enqueue(&self, message: &BorrowedMessage<'_>) {
        let (topic, number, offset) = (message.topic(), message.partition(), message.offset());
        let envelope = record::to_envelope(message);
        let mut assignment = self.shared.lock();
        let Some(mut stream) = assignment.stream_of(topic, number) else { return };
        if assignment.partitions[&stream].offsets.is_rewind(offset) {
            // The log was truncated or recreated, so old receipts would name other messages.
            assignment.partitions.remove(&stream);
            let ended = Revocation::new(stream, ());
            stream = assignment.assign(topic, number, i64::MAX);
            drop(assignment);
            self.shared.report(Ok(Event::Revoked(ended)));
            assignment = self.shared.lock();
        }
        let Some(partition) = assignment.partitions.get_mut(&stream) else { return };
        partition.offsets.fetched(offset);
        if self.source.skip_tombstones && envelope.body.is_none() {
            return partition.offsets.finished(offset);
        }
        partition.push(offset, envelope);
        self.shared.filled.notify_one();
        if !partition.is_full() {
            return;
        }

        let patience = if partition.is_held_back { Duration::ZERO } else { PATIENCE };
        let (mut assignment, wait) = (self.shared.drained)
            .wait_timeout_while(assignment, patience, |now| {
                !now.is_closing && !now.partitions[&stream].wants_more()
            })
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(partition) = assignment.partitions.get_mut(&stream).filter(|_| wait.timed_out())
        {
            partition.is_paused = true;
            let list = list_of([partition]);
            drop(assignment);
            warn_if_failed("pause a partition", self.consumer.pause(&list));
        }
    }

    fn resume_drained(&self) {
        let mut assignment = self.shared.lock();
        let drained = (assignment.partitions.values_mut())
            .filter(|partition| partition.is_paused && partition.wants_more());
        let list = list_of(drained.map(|partition| {
            partition.is_paused = false;
            partition
        }));
        drop(assignment);
        if list.count() > 0 {
            warn_if_failed("resume a partition", self.consumer.resume(&list));
        }
    }

    /// Most errors only inform: the client retries by itself.
    fn judge(&mut self, error: KafkaError) {
        use RDKafkaErrorCode as Code;
        let options = &self.source.options;
        let cause =
            || self.consumer.context().complaints.latest().unwrap_or_else(|| error.to_string());
        let is_fatal = matches!(error, KafkaError::MessageConsumptionFatal(_));
        match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown) if self.is_connected => {
                self.shared
                    .report(Ok(Event::Disconnected(options.error("cannot be reached", cause()))));
                self.is_connected = false;
            }
            Some(Code::AllBrokersDown | Code::BrokerTransportFailure | Code::PartitionEOF) => {}
            Some(
                Code::GroupAuthorizationFailed
                | Code::TopicAuthorizationFailed
                | Code::InconsistentGroupProtocol
                | Code::InvalidSessionTimeout
                | Code::AutoOffsetReset,
            ) => self.shared.report(Err(options.error("refuses the consumer", error))),
            _ if is_fatal => self.shared.report(Err(options.error("ended the consumer", cause()))),
            _ => tracing::warn!(%error, "Kafka reported an error"),
        }
    }

    /// The client says when the brokers are gone, but not when they are back.
    fn probe(&mut self) {
        let topic = self.source.topics.first().map(String::as_str);
        if !self.is_connected && self.consumer.fetch_metadata(topic, PATIENCE).is_ok() {
            self.is_connected = true;
            self.shared.report(Ok(Event::Reconnected));
        }
    }
}

/// librdkafka commits what is stored: on a timer, and before it gives a partition up.
fn store_offsets(consumer: &BaseConsumer<Membership>, shared: &Shared) {
    let mut list = TopicPartitionList::new();
    for partition in shared.lock().partitions.values_mut() {
        if let Some(offset) =
            partition.offsets.resume_at().filter(|offset| partition.stored != Some(*offset))
        {
            partition.stored = Some(offset);
            let added = list.add_partition_offset(
                &partition.topic,
                partition.number,
                Offset::Offset(offset),
            );
            warn_if_failed("note an offset", added);
        }
    }
    if list.count() > 0 {
        warn_if_failed("store offsets", consumer.store_offsets(&list));
    }
}

fn list_of<'a>(partitions: impl IntoIterator<Item = &'a mut Partition>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for partition in partitions {
        list.add_partition(&partition.topic, partition.number);
    }
    list
}

fn warn_if_failed(what: &str, result: KafkaResult<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "the Kafka client could not {what}");
    }
}

/// Follows the group's rebalances. Its callbacks run inside `poll`.
struct Membership {
    shared: Arc<Shared>,
    handover_timeout: Duration,
    complaints: Complaints,
}

impl Membership {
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
            store_offsets(consumer, &self.shared);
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
