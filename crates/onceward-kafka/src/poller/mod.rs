//! Polls the consumer on a thread of its own, so that group membership never depends on handlers,
//! and a rebalance can wait for them without blocking the runtime.

#[cfg(test)]
mod tests;

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use onceward_core::Error;
use onceward_core::adapter::Reconnect;
use onceward_core::source::Event;
use onceward_core::store::Owner;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::assignment::{Partition, Shared};
use crate::committer::{Committer, Mode};
use crate::membership::{Membership, QUERY_TIMEOUT};
use crate::offsets::Offsets;
use crate::options::Options;
use crate::record::RecordId;
use crate::topic_ids::TopicIds;
use crate::transactor::{Failure, Transactor};
use crate::{native, parts, record};

const TICK: Duration = Duration::from_millis(50);
/// A pause throws away what was prefetched, so a full partition gets this long to drain first.
const PATIENCE: Duration = Duration::from_millis(300);
/// How lately the topics' ids were checked when a record is taken. The client waits this long after the
/// failed fetch that a deletion causes, so a new topic's records do not pass for the old one's.
const ID_AGE: Duration = Duration::from_millis(500);
const IDLE_ID_AGE: Duration = Duration::from_secs(5);

/// All that it takes to join the group, again if need be.
#[derive(Clone)]
pub(crate) struct MemberSettings {
    pub(crate) options: Options,
    pub(crate) group: String,
    pub(crate) topics: Vec<String>,
    pub(crate) replay_topic: String,
    pub(crate) dead_letter_topic: String,
    pub(crate) skip_tombstones: bool,
    pub(crate) handover_timeout: Duration,
    pub(crate) is_transactional: bool,
}

pub(crate) struct Poller {
    consumer: BaseConsumer<Membership>,
    shared: Arc<Shared>,
    settings: MemberSettings,
    is_connected: bool,
}

impl Poller {
    pub(crate) fn join(settings: MemberSettings, shared: Arc<Shared>) -> Result<Self, Error> {
        let options = &settings.options;
        let mut config = options.consumer(&settings.group);
        let mode = if settings.is_transactional {
            // Reading committed also makes a new owner wait for the old one's pending offsets.
            config.set("isolation.level", "read_committed");
            let mut transactor = Box::new(Transactor::new(
                options,
                &format!("{}-{}", settings.group, Owner::random()),
            )?);
            transactor.init()?;
            let dead_letter_topic = settings.dead_letter_topic.clone();
            Mode::Transactional { transactor, dead_letter_topic }
        } else {
            Mode::Every(options.duration(&config, "auto.commit.interval.ms")?)
        };
        let mut topics: Vec<_> =
            settings.topics.iter().chain([&settings.replay_topic]).cloned().collect();
        topics.sort_unstable();
        topics.dedup();
        let membership = Membership::new(
            shared.clone(),
            options.clone(),
            Committer::new(mode, shared.clone()),
            TopicIds::new(options, topics.clone())?,
            settings.handover_timeout,
        );
        let consumer: BaseConsumer<_> = config
            .create_with_context(membership)
            .map_err(|error| options.creation_error(error))?;
        let topics: Vec<_> = topics.iter().map(String::as_str).collect();
        consumer
            .subscribe(&topics)
            .map_err(|error| options.error("refused the subscription", error))?;
        Ok(Self { consumer, shared, settings, is_connected: true })
    }

    /// Dropping the consumer at the end commits what is finished, and leaves the group.
    pub(crate) fn run(mut self) {
        while let Err(error) = self.poll_until_closed() {
            // Only the broker knows what committed, and a new member starts from there.
            let (settings, shared) = (self.settings.clone(), self.shared.clone());
            shared.report(Ok(Event::Disconnected(error)));
            drop(self);
            shared.end_streams(|_| true);
            let mut reconnect = Reconnect::default();
            self = loop {
                std::thread::sleep(reconnect.backoff());
                if shared.lock().is_closing {
                    return;
                }
                match Self::join(settings.clone(), shared.clone()) {
                    Ok(poller) => break Self { is_connected: false, ..poller },
                    Err(error) => reconnect
                        .failed(error)
                        .into_iter()
                        .for_each(|event| shared.report(Ok(event))),
                }
            };
        }
    }

    fn poll_until_closed(&mut self) -> Result<(), Error> {
        while !self.shared.lock().is_closing {
            let tick_ends = Instant::now() + TICK;
            while let Some(left) = tick_ends.checked_duration_since(Instant::now()) {
                let error = match self.consumer.poll(left) {
                    Some(Ok(message)) => self.enqueue(&message).map(|()| None)?,
                    other => other.and_then(Result::err),
                };
                if let Some(error) = error {
                    self.judge(error);
                }
            }
            self.consumer.context().check(IDLE_ID_AGE)?;
            let committed = match self.consumer.context().commit(&self.consumer) {
                Ok(()) => Ok(()),
                Err(Failure { error, is_aborted: true, .. }) => self.seek_back(&error),
                Err(Failure { error, .. }) => Err(error),
            };
            // The outputs are gone, so leaving must commit nothing.
            committed.inspect_err(|_| drop(self.shared.end_streams(|_| true)))?;
            self.resume_drained();
            self.probe();
        }
        Ok(())
    }

    /// Reads every partition again from its last commit.
    fn seek_back(&self, cause: &Error) -> Result<(), Error> {
        tracing::warn!(error = %cause, "a transaction was aborted; its inputs are read again");
        for partition in self.shared.end_streams(|_| true) {
            let start = partition.restart_at(self.settings.is_transactional);
            self.restart(partition, start)?;
        }
        // An output that can never be written would otherwise spin.
        std::thread::sleep(PATIENCE);
        Ok(())
    }

    /// The log may have been cut at `offset`, and then old receipts name other records. So the stream ends, and
    /// the next one starts with what it left undone below that offset.
    fn follow_rewind(&self, stream: u64, offset: i64) -> Result<(), Error> {
        for partition in self.shared.end_streams(|partition| partition.stream == stream) {
            let undone = partition.restart_at(self.settings.is_transactional);
            let start = undone.map_or(offset, |undone| undone.min(offset));
            tracing::warn!(
                topic = &*partition.topic,
                partition = partition.number,
                offset,
                start,
                "the log went back to an earlier offset; the partition is read again"
            );
            self.restart(partition, Some(start))?;
        }
        Ok(())
    }

    /// Gives the partition of an ended stream a new one. Without a `start`, the client stands where it should.
    fn restart(&self, mut ended: Partition, start: Option<i64>) -> Result<(), Error> {
        let (topic, number) = (ended.topic.clone(), ended.number);
        let rewound = self.consumer.resume(&list_of([&mut ended])).and_then(|()| {
            start.map_or(Ok(()), |start| {
                self.consumer.seek(&topic, number, Offset::Offset(start), QUERY_TIMEOUT)
            })
        });
        rewound.map_err(|error| self.settings.options.error("cannot seek back", error))?;
        let resume_at = start.or(ended.offsets.resume_at());
        let offsets = resume_at.map(|offset| Offsets::resuming(offset, Vec::new()));
        let offsets = offsets.unwrap_or_default().with_leader_epoch(ended.offsets.leader_epoch());
        self.shared.lock().assign(&topic, number, i64::MAX, offsets);
        Ok(())
    }

    /// Seeks with an epoch, so that the client asks the broker where that ended, and goes back there if it is
    /// below the offset. By itself the client does not ask as it starts, and later asks for the end of its
    /// prefetch, all of which it drops if it finds a cut.
    fn validate(&self, topic: &str, number: i32, (offset, epoch): (i64, i32)) -> Result<(), Error> {
        let mut list = TopicPartitionList::new();
        let added = list.add_partition_offset(topic, number, Offset::Offset(offset));
        native::set_last_leader_epoch(&mut list, epoch);
        added
            .and_then(|()| self.consumer.seek_partitions(list, QUERY_TIMEOUT))
            .and_then(|list| list.elements().iter().try_for_each(|entry| entry.error()))
            .map_err(|error| self.settings.options.error("cannot seek back", error))
    }

    fn enqueue(&self, message: &BorrowedMessage<'_>) -> Result<(), Error> {
        self.consumer.context().check(ID_AGE)?;
        let (topic, number, offset) = (message.topic(), message.partition(), message.offset());
        let (mut envelope, mut defect) = (record::to_envelope(message), None);
        let is_replay = topic == self.settings.replay_topic;
        if is_replay && parts::is_head(&envelope) {
            match parts::gather(&self.settings.options, topic, &envelope)? {
                Some(letter) => envelope = letter,
                None => defect = Some("the parts of this replay are gone; replay its first letter"),
            }
        }
        let is_passed_over = (is_replay && parts::is_part(&envelope))
            || (self.settings.skip_tombstones && envelope.body.is_none());

        let mut assignment = self.shared.lock();
        let Some(stream) = assignment.stream_of(topic, number) else { return Ok(()) };
        let Some(partition) = assignment.partitions.get_mut(&stream) else { return Ok(()) };
        let id = RecordId::of(message);
        if let Some(position) = partition.offsets.position_to_validate(offset, id.leader_epoch) {
            drop(assignment);
            return self.validate(topic, number, position);
        }
        // In a rebalance the client pauses from its own thread, and can miss that it has just handed a record out.
        if partition.last_fetched.replace(id) == Some(id) {
            return Ok(());
        }
        if partition.offsets.is_rewind(offset) {
            drop(assignment);
            return self.follow_rewind(stream, offset);
        }
        partition.offsets.enter_epoch(id.leader_epoch);
        if !partition.offsets.fetched(offset) || is_passed_over {
            partition.offsets.finished(offset);
            return Ok(());
        }
        partition.push(offset, envelope, defect);
        self.shared.filled.notify_one();
        if partition.is_full() {
            drop(assignment);
            self.pause_unless_drained(stream);
        }
        Ok(())
    }

    fn pause_unless_drained(&self, stream: u64) {
        let (mut assignment, _) = (self.shared.drained)
            .wait_timeout_while(self.shared.lock(), PATIENCE, |now| {
                let partition = &now.partitions[&stream];
                // One that is held back will not drain, and the others must not wait for it.
                !(now.is_closing || partition.is_held_back || partition.wants_more())
            })
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(partition) = assignment.partitions.get_mut(&stream)
            && !partition.wants_more()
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
        let mut drained: Vec<_> = drained.collect();
        drained.iter_mut().for_each(|partition| partition.is_paused = false);
        let list = list_of(drained);
        drop(assignment);
        if list.count() > 0 {
            warn_if_failed("resume a partition", self.consumer.resume(&list));
        }
    }

    /// Most errors only inform: the client retries by itself.
    fn judge(&mut self, error: KafkaError) {
        use RDKafkaErrorCode as Code;
        let options = &self.settings.options;
        let cause =
            || self.consumer.context().client_log.latest().unwrap_or_else(|| error.to_string());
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
                | Code::InvalidSessionTimeout,
            ) => self.shared.report(Err(options.error("refuses the consumer", error))),
            Some(Code::AutoOffsetReset) => {
                let what = "has no valid offset for the group (set one with `kafka-consumer-groups.sh --reset-offsets`)";
                self.shared.report(Err(options.error(what, error)));
            }
            _ if is_fatal => self.shared.report(Err(options.error("ended the consumer", cause()))),
            _ => tracing::warn!(%error, "Kafka reported an error"),
        }
    }

    /// The client says when the brokers are gone, but not when they are back.
    fn probe(&mut self) {
        let topic = self.settings.topics.first().map(String::as_str);
        if !self.is_connected && self.consumer.fetch_metadata(topic, PATIENCE).is_ok() {
            self.is_connected = true;
            self.shared.report(Ok(Event::Reconnected));
        }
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
