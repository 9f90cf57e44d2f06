//! Finds queues, and declares the consumer's own.

use lapin::options::QueueDeclareOptions;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, Connection, ErrorKind};

/// Returns how many messages are ready. A missing queue closes the channel.
pub(crate) async fn look_up(channel: &Channel, queue: &ShortString) -> lapin::Result<u32> {
    let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
    Ok(channel.queue_declare(queue.clone(), passive, FieldTable::default()).await?.message_count())
}

pub(crate) fn is_refusal(error: &lapin::Error, code: AMQPSoftError) -> bool {
    matches!(error.kind(), ErrorKind::ProtocolError(error) if *error.kind() == AMQPErrorKind::Soft(code))
}

/// How many messages are ready, if there is such a queue.
pub(crate) async fn find(
    connection: &Connection,
    queue: &ShortString,
) -> lapin::Result<Option<u32>> {
    match look_up(&connection.create_channel().await?, queue).await {
        Err(error) if is_refusal(&error, AMQPSoftError::NOTFOUND) => Ok(None),
        found => found.map(Some),
    }
}

/// A queue that exists is used as it is. A new one has no delivery limit, so that reading dead
/// letters never wears them out.
pub(crate) async fn declare_if_missing(
    connection: &Connection,
    queue: &ShortString,
) -> lapin::Result<()> {
    match find(connection, queue).await? {
        Some(_) => Ok(()),
        None => declare(connection, queue, unlimited_quorum()).await,
    }
}

/// Whether an existing queue is known to have no delivery limit. AMQP can only compare arguments, by
/// declaring it again.
pub(crate) async fn never_wears_out(connection: &Connection, queue: &ShortString) -> bool {
    declare(connection, queue, unlimited_quorum()).await.is_ok()
        || declare(connection, queue, of_type("classic")).await.is_ok()
}

async fn declare(
    connection: &Connection,
    queue: &ShortString,
    arguments: FieldTable,
) -> lapin::Result<()> {
    let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
    connection
        .create_channel()
        .await?
        .queue_declare(queue.clone(), durable, arguments)
        .await
        .map(drop)
}

fn of_type(kind: &str) -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
    arguments
}

fn unlimited_quorum() -> FieldTable {
    let mut arguments = of_type("quorum");
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(-1));
    arguments
}
