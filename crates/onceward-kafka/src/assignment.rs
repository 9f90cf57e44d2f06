//! The partitions that this member owns: what the polling thread and the subscription share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use onceward_core::adapter::lock;
use onceward_core::source::{Delivery, Event, Origin, Receipt, Redelivery, Revocation, Room};
use onceward_core::{Envelope, Error, Outgoing, Reason};
use tokio::sync::Notify;

use crate::offsets::Offsets;
use crate::record::RecordId;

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
        lock(&self.assignment)
    }

    pub(crate) fn report(&self, event: Result<Event, Error>) {
        let mut assignment = self.lock();
        if !assignment.is_closing {
            assignment.events.push_back(event);
            self.filled.notify_one();
        }
    }

    /// Ends streams at once, with no wait for their handlers, and returns their partitions.
    pub(crate) fn end_streams(&self, ends: impl Fn(&Partition) -> bool) -> Vec<Partition> {
        let mut assignment = self.lock();
        let ended: Vec<_> = assignment
            .partitions
            .extract_if(.., |_, partition| ends(partition))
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
    /// By stream, which is one period of owning a partition.
    pub(crate) partitions: BTreeMap<u64, Partition>,
    pub(crate) is_closing: bool,
    /// Under a transaction, a dead letter over this size is stored in parts. It is learnt from refusals.
    pub(crate) largest_letter: Option<usize>,
    streams: BTreeMap<Arc<str>, BTreeMap<i32, u64>>,
    events: VecDeque<Result<Event, Error>>,
    last_stream: u64,
    last_served: u64,
}

impl Assignment {
    pub(crate) fn assign(
        &mut self,
        topic: &str,
        number: i32,
        log_end: i64,
        offsets: Offsets,
    ) -> u64 {
        self.last_stream += 1;
        let (stream, topic) = (self.last_stream, Arc::<str>::from(topic));
        self.streams.entry(topic.clone()).or_default().insert(number, stream);
        self.partitions.insert(
            stream,
            Partition { topic, number, stream, log_end, offsets, ..Partition::default() },
        );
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

    /// Halving the limit spares an abort for each dead letter of about this size.
    pub(crate) fn refused_letter(&mut self, size: usize) {
        self.largest_letter = Some(self.largest_letter.unwrap_or(size).min(size / 2));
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

pub(crate) struct Commit {
    pub(crate) offset: i64,
    pub(crate) metadata: String,
    pub(crate) at: Instant,
}

#[derive(Default)]
pub(crate) struct Partition {
    pub(crate) topic: Arc<str>,
    pub(crate) number: i32,
    pub(crate) offsets: Offsets,
    pub(crate) last_fetched: Option<RecordId>,
    /// The last commit, unless it is known to have failed.
    pub(crate) committed: Option<Commit>,
    /// Whether the consumer wants none of its deliveries now.
    pub(crate) is_held_back: bool,
    /// Whether librdkafka has been told to stop fetching it.
    pub(crate) is_paused: bool,
    pub(crate) stream: u64,
    /// Below this, an earlier owner may have seen the message.
    log_end: i64,
    queue: VecDeque<Delivery>,
    queued_bytes: usize,
    /// By input offset, under a transaction.
    outputs: BTreeMap<i64, Vec<Outgoing>>,
    output_bytes: usize,
}

impl Partition {
    pub(crate) fn push(&mut self, offset: i64, envelope: Envelope, defect: Option<&str>) {
        let origin = Origin::new("kafka", self.topic.clone()).at(self.number, offset);
        let redelivery = if offset < self.log_end { Redelivery::Possibly } else { Redelivery::No };
        let receipt = Receipt { stream: self.stream, position: offset.cast_unsigned() };
        self.queued_bytes += envelope.size();
        let delivery = Delivery::new(envelope, origin, redelivery, receipt);
        self.queue.push_back(match defect {
            Some(defect) => delivery.unreadable(Reason::Undecodable, defect),
            None => delivery,
        });
    }

    /// Where to read from once this stream has ended, unless it has fetched nothing. A transaction's
    /// outputs end with their stream, so what has finished since the last commit must run again too.
    pub(crate) fn restart_at(&self, is_transactional: bool) -> Option<i64> {
        let first = self.offsets.first()?;
        if is_transactional {
            Some(self.committed.as_ref().map_or(first, |commit| commit.offset))
        } else {
            self.offsets.resume_at()
        }
    }

    /// Whether the commit says anything new, or the last one is due to be renewed.
    pub(crate) fn needs(&self, commit: &Commit, renewal: Duration) -> bool {
        self.committed.as_ref().is_none_or(|last| {
            (last.offset, &last.metadata) != (commit.offset, &commit.metadata)
                || commit.at - last.at >= renewal
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unchanged_commit_is_sent_again_only_to_renew_it() {
        let (start, renewal) = (Instant::now(), Duration::from_secs(30));
        let commit = |offset, metadata: &str, at| Commit { offset, metadata: metadata.into(), at };
        let idle = Partition { committed: Some(commit(5, "a", start)), ..Partition::default() };
        assert!(!idle.needs(&commit(5, "a", start + renewal / 2), renewal));
        for due in [commit(5, "a", start + renewal), commit(5, "b", start), commit(6, "a", start)] {
            assert!(idle.needs(&due, renewal));
        }
    }
}
