//! The partitions that this member owns: what the polling thread and the subscription share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use onceward_core::source::{Delivery, Event, Origin, Receipt, Redelivery, Revocation, Room};
use onceward_core::{Envelope, Error, Outgoing};
use tokio::sync::Notify;

use crate::offsets::Offsets;

/// What may wait here for each partition. librdkafka's own queue is the real prefetch.
const QUEUE_MESSAGES: usize = 2_048;
const QUEUE_BYTES: usize = 1 << 20;

/// Outputs wait for every earlier offset, so past this a partition delivers no more.
const OUTPUT_BYTES: usize = 16 << 20;
/// What an output costs beside its envelope's bytes.
const OUTPUT_OVERHEAD: usize = 256;

#[derive(Default)]
pub(crate) struct Shared {
    assignment: Mutex<Assignment>,
    /// Wakes the subscription.
    pub(crate) filled: Notify,
    /// Wakes the polling thread.
    pub(crate) drained: Condvar,
}

impl Shared {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Assignment> {
        self.assignment.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn report(&self, event: Result<Event, Error>) {
        let mut assignment = self.lock();
        if !assignment.is_closing {
            assignment.events.push_back(event);
            self.filled.notify_one();
        }
    }

    /// Ends streams at once, with no wait for their handlers, and returns their partitions.
    pub(crate) fn end_streams(&self, ends: impl Fn(u64) -> bool) -> Vec<Partition> {
        let mut assignment = self.lock();
        let ended: Vec<_> = assignment
            .partitions
            .extract_if(.., |stream, _| ends(*stream))
            .map(|(_, ended)| ended)
            .collect();
        for partition in &ended {
            assignment.revoke(&partition.topic, partition.number);
            assignment.events.push_back(Ok(Event::Revoked(Revocation::new(partition.stream, ()))));
        }
        self.filled.notify_one();
        ended
    }

    pub(crate) fn close(&self) {
        let mut assignment = self.lock();
        assignment.is_closing = true;
        // A revocation that nobody will read must not keep the thread waiting.
        assignment.events.clear();
        self.drained.notify_one();
    }
}

#[derive(Default)]
pub(crate) struct Assignment {
    /// By stream, which is one spell of owning a partition.
    pub(crate) partitions: BTreeMap<u64, Partition>,
    pub(crate) is_closing: bool,
    streams: BTreeMap<Arc<str>, BTreeMap<i32, u64>>,
    events: VecDeque<Result<Event, Error>>,
    last_stream: u64,
    last_served: u64,
}

impl Assignment {
    pub(crate) fn assign(&mut self, topic: &str, number: i32, log_end: i64) -> u64 {
        self.last_stream += 1;
        let (stream, topic) = (self.last_stream, Arc::<str>::from(topic));
        self.streams.entry(topic.clone()).or_default().insert(number, stream);
        self.partitions
            .insert(stream, Partition { topic, number, stream, log_end, ..Partition::default() });
        stream
    }

    pub(crate) fn stream_of(&self, topic: &str, number: i32) -> Option<u64> {
        self.streams.get(topic)?.get(&number).copied()
    }

    /// Ends a partition's deliveries. Its receipts count until it is removed from `partitions`.
    pub(crate) fn revoke(&mut self, topic: &str, number: i32) -> Option<u64> {
        let stream = self.streams.get_mut(topic)?.remove(&number)?;
        self.partitions.get_mut(&stream)?.queue.clear();
        Some(stream)
    }

    /// Keeps a delivery's outputs until its offset commits. Those of a stale receipt are dropped.
    pub(crate) fn attach(&mut self, receipt: Receipt, outputs: Vec<Outgoing>) {
        if let Some(partition) = self.partitions.get_mut(&receipt.stream) {
            partition.output_bytes += size_of_all(&outputs);
            let replaced = partition.outputs.insert(receipt.position.cast_signed(), outputs);
            partition.output_bytes -= size_of_all(&replaced.unwrap_or_default());
        }
    }

    pub(crate) fn next_event(&mut self, room: Room) -> Option<Result<Event, Error>> {
        self.events.pop_front().or_else(|| {
            let deliveries = room.fill(|| self.next_delivery());
            (!deliveries.is_empty()).then_some(Ok(Event::Deliveries(deliveries)))
        })
    }

    /// Partitions take turns.
    fn next_delivery(&mut self) -> Option<Delivery> {
        let turn = self.last_served + 1;
        let mut in_turn = self.partitions.range(turn..).chain(self.partitions.range(..turn));
        let (&stream, _) = in_turn.find(|(_, partition)| partition.can_deliver())?;
        self.last_served = stream;
        let partition = self.partitions.get_mut(&stream)?;
        let delivery = partition.queue.pop_front()?;
        partition.queued_bytes -= delivery.envelope.size();
        Some(delivery)
    }
}

#[derive(Default)]
pub(crate) struct Partition {
    pub(crate) topic: Arc<str>,
    pub(crate) number: i32,
    pub(crate) offsets: Offsets,
    /// The offset that was last handed on to be committed.
    pub(crate) committed: Option<i64>,
    /// Whether the consumer wants none of its deliveries now.
    pub(crate) is_held_back: bool,
    /// Whether librdkafka has been told to stop fetching it.
    pub(crate) is_paused: bool,
    stream: u64,
    /// Below this, an earlier owner may have seen the message.
    log_end: i64,
    queue: VecDeque<Delivery>,
    queued_bytes: usize,
    /// By input offset, under a transaction.
    outputs: BTreeMap<i64, Vec<Outgoing>>,
    output_bytes: usize,
}

impl Partition {
    pub(crate) fn push(&mut self, offset: i64, envelope: Envelope) {
        let origin = Origin::new("kafka", self.topic.clone()).at(self.number, offset);
        let redelivery = if offset < self.log_end { Redelivery::Possibly } else { Redelivery::No };
        let receipt = Receipt { stream: self.stream, position: offset.cast_unsigned() };
        self.queued_bytes += envelope.size();
        self.queue.push_back(Delivery::new(envelope, origin, redelivery, receipt));
    }

    pub(crate) fn take_outputs_below(&mut self, offset: i64) -> Vec<Outgoing> {
        let outputs: Vec<_> = self
            .outputs
            .extract_if(..offset, |_, _| true)
            .flat_map(|(_, outputs)| outputs)
            .collect();
        self.output_bytes -= size_of_all(&outputs);
        outputs
    }

    fn can_deliver(&self) -> bool {
        !self.is_held_back && !self.queue.is_empty() && self.output_bytes < OUTPUT_BYTES
    }

    pub(crate) fn is_full(&self) -> bool {
        self.queue.len() >= QUEUE_MESSAGES || self.queued_bytes >= QUEUE_BYTES
    }

    pub(crate) fn wants_more(&self) -> bool {
        self.queue.len() <= QUEUE_MESSAGES / 2 && self.queued_bytes <= QUEUE_BYTES / 2
    }
}

fn size_of_all(outputs: &[Outgoing]) -> usize {
    outputs.iter().map(|output| output.envelope.size() + OUTPUT_OVERHEAD).sum()
}
