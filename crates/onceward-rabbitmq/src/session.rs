//! One connection's life as a consumer: its channel, and the deliveries that it has not acked.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::future::join_all;
use lapin::options::{BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{FieldTable, ShortString};
use lapin::{Channel, Connection, Consumer};
use onceward_core::Error;

use crate::broker::{Broker, SETUP_TIMEOUT};
use crate::properties::Native;
use crate::queues::{declare_if_missing, look_up};

pub(crate) const NORMAL_CLOSE: u16 = 200;

/// What each session of a subscription is opened with.
pub(crate) struct Plan {
    pub(crate) broker: Broker,
    pub(crate) consumer: String,
    pub(crate) queue: ShortString,
    pub(crate) dead_letter_queue: ShortString,
    pub(crate) prefetch: u16,
}

pub(crate) struct Session {
    pub(crate) stream: u64,
    pub(crate) deliveries: Consumer,
    connection: Connection,
    channel: Channel,
    unacked: Mutex<BTreeMap<u64, Native>>,
    /// An ack that crossed a wider one would name a settled tag, which closes the channel.
    acking: tokio::sync::Mutex<()>,
}

impl Session {
    pub(crate) async fn open(plan: &Plan, stream: u64) -> Result<Self, Error> {
        let Plan { broker, queue, dead_letter_queue, .. } = plan;
        let connection = broker.connect(&plan.consumer).await?;
        let unreadable = format!("cannot deliver from the queue {:?}", queue.as_str());
        let find = async {
            let channel = connection.create_channel().await?;
            look_up(&channel, queue).await.map(|_| channel)
        };
        let channel = broker.within(SETUP_TIMEOUT, &unreadable, find).await?;

        let undeclared = format!(
            "cannot create the queue {:?} (you can create it yourself)",
            dead_letter_queue.as_str()
        );
        broker
            .within(SETUP_TIMEOUT, &undeclared, declare_if_missing(&connection, dead_letter_queue))
            .await?;

        let consume = async {
            channel.basic_qos(plan.prefetch, BasicQosOptions::default()).await?;
            channel
                .basic_consume(
                    queue.clone(),
                    "".into(),
                    BasicConsumeOptions::default(),
                    FieldTable::default(),
                )
                .await
        };
        let deliveries = broker.within(SETUP_TIMEOUT, &unreadable, consume).await?;
        Ok(Self {
            stream,
            deliveries,
            connection,
            channel,
            unacked: Mutex::default(),
            acking: tokio::sync::Mutex::default(),
        })
    }

    pub(crate) fn unacked(&self) -> MutexGuard<'_, BTreeMap<u64, Native>> {
        self.unacked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.channel.status().connected()
    }

    pub(crate) fn frame_max(&self) -> usize {
        self.connection.configuration().frame_max() as usize
    }

    pub(crate) async fn lag(&self) -> Option<u64> {
        let ready = look_up(&self.channel, &self.deliveries.queue()).await.ok()?;
        Some(u64::from(ready) + self.unacked().len() as u64)
    }

    /// One ack covers the finished prefix. Tags past an unfinished one are acked singly, or they
    /// would use up the prefetch.
    pub(crate) async fn ack(&self, mut tags: Vec<u64>) {
        let _turn = self.acking.lock().await;
        let lowest_unfinished = {
            let mut unacked = self.unacked();
            tags.retain(|tag| unacked.remove(tag).is_some());
            unacked.keys().next().copied().unwrap_or(u64::MAX)
        };
        let prefix =
            tags.iter().filter(|tag| **tag < lowest_unfinished).max().map(|tag| (*tag, true));
        let singles = tags.iter().filter(|tag| **tag > lowest_unfinished).map(|tag| (*tag, false));
        let acks = prefix.into_iter().chain(singles);
        // An ack fails only on a dead channel, whose deliveries come again.
        join_all(
            acks.map(|(tag, multiple)| self.channel.basic_ack(tag, BasicAckOptions { multiple })),
        )
        .await;
    }

    /// Closing requeues what is unacked. A quorum queue loses the last acks unless a cancel and a
    /// round trip come first.
    pub(crate) async fn close(&self) {
        let flush = async {
            self.channel.basic_cancel(self.deliveries.tag(), BasicCancelOptions::default()).await?;
            look_up(&self.channel, &self.deliveries.queue()).await?;
            self.channel.close(NORMAL_CLOSE, "".into()).await
        };
        let close = async { flush.await.and(self.connection.close(NORMAL_CLOSE, "".into()).await) };
        if let Ok(Err(error)) = tokio::time::timeout(SETUP_TIMEOUT / 2, close).await {
            tracing::debug!(%error, "a RabbitMQ connection was gone before it was closed");
        }
    }
}
