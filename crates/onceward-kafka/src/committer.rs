//! Tells Kafka how far each partition is finished.

use std::sync::{Arc, Mutex, PoisonError};

use onceward_core::Outgoing;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::{Offset, TopicPartitionList};

use crate::assignment::Shared;
use crate::poller::warn_if_failed;
use crate::producer::{Failure, Progress, Transactor};

pub(crate) enum Committer {
    /// librdkafka commits what is stored: on a timer, and before it gives a partition up.
    Stored,
    /// Offsets commit together with the outputs below them.
    Transactional(Mutex<Transactor>),
}

impl Committer {
    /// After a failure the outputs are gone, so every partition must be read again from its last commit.
    pub(crate) fn commit<C: ConsumerContext>(
        &self,
        consumer: &BaseConsumer<C>,
        shared: &Shared,
    ) -> Result<(), Failure> {
        // The broker fences by this metadata, but takes the blank one of a member that was thrown out.
        let group =
            matches!(self, Self::Transactional(_)).then(|| consumer.group_metadata()).flatten();
        if consumer.assignment_lost() {
            return Ok(());
        }
        let (mut offsets, mut outputs, mut advances) =
            (TopicPartitionList::new(), Vec::<Outgoing>::new(), Vec::new());
        for (stream, partition) in &mut shared.lock().partitions {
            if let Some(offset) =
                partition.offsets.resume_at().filter(|offset| partition.committed != Some(*offset))
            {
                outputs.extend(partition.take_outputs_below(offset));
                advances.push((*stream, offset));
                let added = offsets.add_partition_offset(
                    &partition.topic,
                    partition.number,
                    Offset::Offset(offset),
                );
                warn_if_failed("note an offset", added);
            }
        }
        match self {
            _ if advances.is_empty() => return Ok(()),
            Self::Stored => warn_if_failed("store offsets", consumer.store_offsets(&offsets)),
            Self::Transactional(transactor) => {
                let group = group.expect("a consumer with a group id has group metadata");
                let progress = Arc::new(Progress { offsets, group });
                transactor
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .commit(&outputs, Some(&progress))?;
            }
        }
        let mut assignment = shared.lock();
        for (stream, offset) in advances {
            assignment
                .partitions
                .entry(stream)
                .and_modify(|partition| partition.committed = Some(offset));
        }
        // Partitions that waited for their outputs to leave can go on.
        shared.filled.notify_one();
        Ok(())
    }
}
