//! The calls of librdkafka that rdkafka does not wrap.
#![expect(
    unsafe_code,
    reason = "rdkafka has no topic ids, leader epochs or commit with a result and a time limit, and panics on metadata that is not UTF-8"
)]

use std::ffi::{CStr, CString};
use std::marker::PhantomData;
use std::time::Duration;
use std::{ptr, slice};

use rdkafka::bindings as c;
use rdkafka::client::Client;
use rdkafka::error::{IsError, RDKafkaErrorCode};
use rdkafka::types::{RDKafkaAdminOp, RDKafkaRespErr};
use rdkafka::{ClientContext, TopicPartitionList};

type Outcome<T> = Result<T, RDKafkaErrorCode>;

/// Starts a commit. Its result comes to the consumer's `commit_callback`.
pub(crate) fn start_commit<C: ClientContext>(
    consumer: &Client<C>,
    offsets: &TopicPartitionList,
) -> Outcome<()> {
    // SAFETY: the client is alive.
    let queue =
        Queue(unsafe { c::rd_kafka_queue_get_consumer(consumer.native_ptr()) }, PhantomData);
    queue.commit(consumer, offsets)
}

/// Commits, and returns the errors of the request and of its partitions.
pub(crate) fn commit<C: ClientContext>(
    consumer: &Client<C>,
    offsets: &TopicPartitionList,
    limit: Duration,
) -> Vec<RDKafkaErrorCode> {
    let queue = Queue::of(consumer);
    let reply = match queue.commit(consumer, offsets).and_then(|()| queue.reply(limit)) {
        Ok(reply) => reply,
        Err(code) => return vec![code],
    };
    // SAFETY: the list, if there is one, belongs to the reply, which outlives `entries`.
    let entries = unsafe { entries(c::rd_kafka_event_topic_partition_list(reply.0)) };
    let outcomes = entries.iter().map(|entry| outcome(entry.err)).chain([reply.outcome()]);
    outcomes.filter_map(Result::err).collect()
}

/// The metadata of each entry, in the list's order.
pub(crate) fn metadata(list: &TopicPartitionList) -> Vec<Vec<u8>> {
    // SAFETY: the entries, and their metadata of the given size, belong to the borrowed list.
    unsafe {
        let of = |entry: &c::rd_kafka_topic_partition_t| {
            array(entry.metadata.cast::<u8>(), entry.metadata_size).to_vec()
        };
        entries(list.ptr()).iter().map(of).collect()
    }
}

/// The leader epoch of each entry, in the list's order.
pub(crate) fn leader_epochs(list: &TopicPartitionList) -> Vec<Option<i32>> {
    // SAFETY: the entries belong to the borrowed list.
    unsafe {
        let of = |entry| c::rd_kafka_topic_partition_get_leader_epoch(ptr::from_ref(entry));
        entries(list.ptr()).iter().map(of).map(|epoch| (epoch >= 0).then_some(epoch)).collect()
    }
}

/// Gives the list's last entry a leader epoch.
pub(crate) fn set_last_leader_epoch(list: &mut TopicPartitionList, epoch: i32) {
    let Some(last) = list.count().checked_sub(1) else { return };
    // SAFETY: the entry is within the list, of which we have the only borrow.
    unsafe { c::rd_kafka_topic_partition_set_leader_epoch((*list.ptr()).elems.add(last), epoch) }
}

/// Asks for the ids of topics. It leaves out those that are missing, and all if the brokers have no ids.
pub(crate) fn topic_ids<C: ClientContext>(
    client: &Client<C>,
    topics: &[String],
    limit: Duration,
) -> Outcome<Vec<(String, u128)>> {
    let names: Vec<_> = topics.iter().flat_map(|topic| CString::new(topic.as_str())).collect();
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let (queue, client) = (Queue::of(client), client.native_ptr());
    // SAFETY: the names outlive this block. The request copies the collection and the options, which
    // are each freed once. With a size of 0 no error text is written.
    unsafe {
        let topics = c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), names.len());
        let options =
            c::rd_kafka_AdminOptions_new(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS);
        c::rd_kafka_AdminOptions_set_request_timeout(options, millis(limit), ptr::null_mut(), 0);
        c::rd_kafka_DescribeTopics(client, topics, options, queue.0);
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_TopicCollection_destroy(topics);
    }
    let reply = queue.reply(limit)?;
    reply.outcome()?;
    let (mut ids, mut count) = (Vec::new(), 0);
    // SAFETY: the queue served only this request, so the reply is its result. The descriptions, their
    // names and their ids belong to the reply, which outlives this block.
    unsafe {
        let result = c::rd_kafka_event_DescribeTopics_result(reply.0);
        let topics = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        for &topic in array(topics, count) {
            let id = c::rd_kafka_TopicDescription_topic_id(topic);
            let [high, low] =
                [c::rd_kafka_Uuid_most_significant_bits, c::rd_kafka_Uuid_least_significant_bits]
                    .map(|half| u128::from(half(id).cast_unsigned()));
            if c::rd_kafka_TopicDescription_error(topic).is_null() && high | low != 0 {
                let name = CStr::from_ptr(c::rd_kafka_TopicDescription_name(topic));
                ids.push((name.to_string_lossy().into_owned(), (high << 64) | low));
            }
        }
    }
    Ok(ids)
}

/// It must be gone before its client.
struct Queue<'client>(*mut c::rd_kafka_queue_t, PhantomData<&'client ()>);

impl<'client> Queue<'client> {
    fn of<C: ClientContext>(client: &'client Client<C>) -> Self {
        // SAFETY: the client is alive.
        Self(unsafe { c::rd_kafka_queue_new(client.native_ptr()) }, PhantomData)
    }

    fn commit<C: ClientContext>(
        &self,
        consumer: &Client<C>,
        offsets: &TopicPartitionList,
    ) -> Outcome<()> {
        // SAFETY: all three are alive. The call copies the list, and keeps its own hold on the queue.
        outcome(unsafe {
            let client = consumer.native_ptr();
            c::rd_kafka_commit_queue(client, offsets.ptr(), self.0, None, ptr::null_mut())
        })
    }

    fn reply(&self, limit: Duration) -> Outcome<Reply<'client>> {
        // SAFETY: the queue is alive.
        let event = unsafe { c::rd_kafka_queue_poll(self.0, millis(limit)) };
        if event.is_null() {
            return Err(RDKafkaErrorCode::OperationTimedOut);
        }
        Ok(Reply(event, PhantomData))
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: this handle is ours, and its client is alive.
            unsafe { c::rd_kafka_queue_destroy(self.0) }
        }
    }
}

struct Reply<'client>(*mut c::rd_kafka_event_t, PhantomData<&'client ()>);

impl Reply<'_> {
    fn outcome(&self) -> Outcome<()> {
        // SAFETY: the event is alive.
        outcome(unsafe { c::rd_kafka_event_error(self.0) })
    }
}

impl Drop for Reply<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and its client is alive.
        unsafe { c::rd_kafka_event_destroy(self.0) }
    }
}

/// # Safety
/// The list must be null, or live unchanged for `'a`.
unsafe fn entries<'a>(
    list: *const c::rd_kafka_topic_partition_list_t,
) -> &'a [c::rd_kafka_topic_partition_t] {
    // SAFETY: a list has `cnt` entries.
    unsafe { list.as_ref().map_or(&[], |list| array(list.elems, list.cnt.unsigned_abs() as usize)) }
}

/// # Safety
/// `first` must be null, or point to `count` values that live unchanged for `'a`.
unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if first.is_null() { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

fn outcome(code: RDKafkaRespErr) -> Outcome<()> {
    if code.is_error() { Err(code.into()) } else { Ok(()) }
}

fn millis(limit: Duration) -> i32 {
    limit.as_millis().try_into().unwrap_or(i32::MAX)
}
