//! Tells Kafka how far each partition is finished.
//!
//! librdkafka's automatic commit will not do: it sends an offset only when it has grown, and never
//! for a change of its metadata.

use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward_core::Outgoing;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{Offset, TopicPartitionList};

use crate::assignment::{Commit, Partition, Shared};
use crate::producer::is_too_large;
use crate::topic_ids::TopicIds;
use crate::transactor::{Failure, Progress, Transactor};
use crate::{checkpoint, native};

/// The brokers' default for `offset.metadata.max.bytes`. A lower one is found by trying.
const METADATA_BYTES: usize = 4_096;
/// A broker counts an offset's retention from its last commit, so an idle one is committed again.
const RENEWAL: Duration = Duration::from_secs(30);
const LAST_COMMIT_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) enum Mode {
    /// One commit at a time, this long apart.
    Every(Duration),
    /// Offsets commit together with the outputs below them.
    Transactional { transactor: Box<Transactor>, dead_letter_topic: String },
}

pub(crate) struct Committer {
    mode: Mode,
    shared: Arc<Shared>,
    metadata_cap: usize,
    longest_metadata: usize,
    is_in_flight: bool,
    started: Option<Instant>,
    warned: Option<Instant>,
}

#[derive(Default)]
struct Batch {
    offsets: TopicPartitionList,
    outputs: Vec<Outgoing>,
    /// By stream.
    commits: Vec<(u64, Commit)>,
}

impl Committer {
    pub(crate) fn new(mode: Mode, shared: Arc<Shared>) -> Self {
        Self {
            mode,
            shared,
            metadata_cap: METADATA_BYTES,
            longest_metadata: 0,
            is_in_flight: false,
            started: None,
            warned: None,
        }
    }

    /// A transaction drops the outputs above its offsets, so what finished there must run again.
    pub(crate) fn keeps_finished(&self) -> bool {
        matches!(self.mode, Mode::Every(_))
    }

    /// After a failure the outputs are gone, so every partition must be read again from its last commit.
    pub(crate) fn commit<C: ConsumerContext>(
        &mut self,
        consumer: &BaseConsumer<C>,
        ids: &TopicIds,
    ) -> Result<(), Failure> {
        let Mode::Every(interval) = self.mode else { return self.transact(consumer, ids) };
        let is_early = self.started.is_some_and(|started| started.elapsed() < interval);
        if self.is_in_flight || is_early || consumer.assignment_lost() {
            return Ok(());
        }
        self.started = Some(Instant::now());
        let batch = self.gather(ids, |_, partition, commit| partition.needs(commit, RENEWAL));
        if !batch.commits.is_empty() {
            self.is_in_flight = true;
            self.note(batch.commits);
            if let Err(code) = native::start_commit(consumer.client(), &batch.offsets) {
                self.answered(&[code]);
            }
        }
        Ok(())
    }

    /// Takes the result of the commit in flight.
    pub(crate) fn answered(&mut self, errors: &[Code]) {
        self.is_in_flight = false;
        let Some(first) = errors.first() else { return };
        self.shared.lock().partitions.values_mut().for_each(|partition| partition.committed = None);
        let is_routine = |code: &&Code| {
            matches!(
                code,
                Code::RebalanceInProgress | Code::IllegalGeneration | Code::StaleMemberEpoch
            )
        };
        if errors.contains(&Code::OffsetMetadataTooLarge) && self.shorten_metadata() {
            self.started = None;
        } else if let Some(error) = errors.iter().find(|code| !is_routine(code))
            && self.warned.is_none_or(|warned| warned.elapsed() >= WARNING_INTERVAL)
        {
            self.warned = Some(Instant::now());
            tracing::warn!(%error, "a commit failed; until one succeeds, a restart repeats messages");
        } else {
            tracing::debug!(error = %first, "a commit failed, and is sent again");
        }
    }

    /// Commits streams that are being given up, and waits for the answer.
    pub(crate) fn commit_last<C: ConsumerContext>(
        &mut self,
        consumer: &BaseConsumer<C>,
        ids: &TopicIds,
        streams: &[u64],
    ) -> Result<(), Failure> {
        if matches!(self.mode, Mode::Transactional { .. }) {
            return self.transact(consumer, ids);
        }
        let deadline = Instant::now() + LAST_COMMIT_TIMEOUT;
        loop {
            let batch = self.gather(ids, |stream, _, _| streams.contains(&stream));
            if batch.commits.is_empty() || consumer.assignment_lost() {
                return Ok(());
            }
            let errors = native::commit(consumer.client(), &batch.offsets, LAST_COMMIT_TIMEOUT);
            if errors.contains(&Code::OffsetMetadataTooLarge) && self.shorten_metadata() {
                continue;
            }
            // The next heartbeat brings the member's new epoch.
            if errors.contains(&Code::StaleMemberEpoch) && Instant::now() < deadline {
                std::thread::sleep(RETRY_DELAY);
                continue;
            }
            if let Some(error) = errors.first() {
                tracing::warn!(%error, "a commit failed as partitions moved; some messages may come again");
            }
            return Ok(());
        }
    }

    fn transact<C: ConsumerContext>(
        &mut self,
        consumer: &BaseConsumer<C>,
        ids: &TopicIds,
    ) -> Result<(), Failure> {
        // The broker fences by this metadata, but takes the blank one of a member that was thrown out.
        let group = consumer.group_metadata();
        if consumer.assignment_lost() {
            return Ok(());
        }
        let Batch { offsets, outputs, commits } =
            self.gather(ids, |_, partition, commit| partition.needs(commit, RENEWAL));
        if let Mode::Transactional { transactor, dead_letter_topic } = &mut self.mode
            && !commits.is_empty()
        {
            let group = group.expect("a consumer with a group id has group metadata");
            let progress = Arc::new(Progress { offsets, group });
            if let Err(failure) = transactor.commit(&outputs, Some(&progress)) {
                let too_large = failure.refused.iter().filter(|(_, error)| is_too_large(error));
                for output in too_large.map(|(index, _)| &outputs[*index]) {
                    if output.destination == *dead_letter_topic {
                        self.shared.lock().refused_letter(output.envelope.size());
                    }
                }
                if failure.code == Some(Code::OffsetMetadataTooLarge) {
                    self.shorten_metadata();
                }
                return Err(failure);
            }
            self.note(commits);
            // Partitions that waited for their outputs to leave can go on.
            self.shared.filled.notify_one();
        }
        Ok(())
    }

    fn gather(
        &mut self,
        ids: &TopicIds,
        is_wanted: impl Fn(u64, &Partition, &Commit) -> bool,
    ) -> Batch {
        let (mut batch, at, keeps_finished) =
            (Batch::default(), Instant::now(), self.keeps_finished());
        for (stream, partition) in &mut self.shared.lock().partitions {
            let Some(offset) = partition.offsets.resume_at() else { continue };
            let finished = partition.offsets.finished_ahead().take_while(|_| keeps_finished);
            let metadata =
                checkpoint::write(offset, ids.of(&partition.topic), finished, self.metadata_cap);
            let commit = Commit { offset, metadata, at };
            if is_wanted(*stream, partition, &commit) {
                let mut entry = batch.offsets.add_partition(&partition.topic, partition.number);
                entry.set_offset(Offset::Offset(offset)).expect("a log has no negative offset");
                if !commit.metadata.is_empty() {
                    entry.set_metadata(&commit.metadata);
                }
                if let Some(epoch) = partition.offsets.leader_epoch() {
                    native::set_last_leader_epoch(&mut batch.offsets, epoch);
                }
                batch.outputs.extend(partition.take_outputs_below(offset));
                batch.commits.push((*stream, commit));
            }
        }
        if let Some(longest) = batch.commits.iter().map(|(_, commit)| commit.metadata.len()).max() {
            self.longest_metadata = longest;
        }
        batch
    }

    fn note(&self, commits: Vec<(u64, Commit)>) {
        let mut assignment = self.shared.lock();
        for (stream, commit) in commits {
            if let Some(partition) = assignment.partitions.get_mut(&stream) {
                partition.committed = Some(commit);
            }
        }
    }

    /// Whether there was anything left to cut.
    fn shorten_metadata(&mut self) -> bool {
        let cap = match self.longest_metadata {
            0 => return false,
            1..=checkpoint::HEAD_BYTES => 0,
            longest => checkpoint::HEAD_BYTES.max(longest / 2),
        };
        self.metadata_cap = self.metadata_cap.min(cap);
        tracing::warn!(
            bytes = self.metadata_cap,
            "commits are cut to fit the broker, and remember less; set its offset.metadata.max.bytes to {METADATA_BYTES}"
        );
        true
    }
}
