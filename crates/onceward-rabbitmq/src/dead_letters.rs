//! Reads dead letters back and replays them. `<consumer>.replayed` records which were sent.
//!
//! Nothing is acked. A quorum queue keeps the order only if one consumer takes all and its channel is
//! closed: what `basic.get` took comes back shuffled, and a part comes back behind the rest.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::protocol::AMQPSoftError;
use lapin::types::{FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Connection, Consumer};
use onceward_core::admin::{self, DeadLetters, Letter, header};
use onceward_core::{Error, Outgoing, Publisher};
use tokio::time::sleep;

use crate::broker::{Broker, SETUP_TIMEOUT, short};
use crate::publisher::Parcel;
use crate::session::NORMAL_CLOSE;
use crate::{RabbitPublisher, RabbitSource, properties, queues};

const PAGE_LETTERS: usize = 100;

impl RabbitSource {
    /// `is_vouched_for` says that the queue has no delivery limit, where AMQP cannot show it.
    #[doc(hidden)]
    pub async fn dead_letters(
        &self,
        consumer: &str,
        is_vouched_for: bool,
    ) -> Result<Box<dyn DeadLetters>, Error> {
        let (broker, name) = (self.broker.clone(), self.dead_letter_queue_of(consumer));
        let connection = broker.connect("onceward dead letters").await?;
        lock(&broker, &connection, consumer).await?;
        let letters = Scan::start(&broker, &connection, &name).await?.ok_or_else(|| {
            broker.error(&format!("has no queue {name:?}"), "check the consumer's name")
        })?;
        if !is_vouched_for && !queues::never_wears_out(&connection, &letters.queue).await {
            return Err(Error::config(format!(
                "the queue {name:?} may have a delivery limit, and each reading would count against it; give it \
                 the policy `delivery-limit: -1`, then pass --no-delivery-limit"
            )));
        }
        Ok(Box::new(Pass {
            publisher: RabbitPublisher::at(broker.clone()),
            notes_queue: short("a queue's name", format!("{consumer}.replayed"))?,
            has_notes_queue: false,
            notes: None,
            page: HashMap::new(),
            broker,
            connection,
            letters,
        }))
    }
}

/// A second reader would miss what the first is holding, so each keeps an exclusive queue as a lock.
async fn lock(broker: &Broker, connection: &Connection, consumer: &str) -> Result<(), Error> {
    let name = short("a queue's name", format!("{consumer}.dlq.reader"))?;
    let exclusive = QueueDeclareOptions { exclusive: true, ..QueueDeclareOptions::default() };
    let wait_for_turn = async {
        loop {
            let channel = connection.create_channel().await?;
            match channel.queue_declare(name.clone(), exclusive, FieldTable::default()).await {
                Err(error) if queues::is_refusal(&error, AMQPSoftError::RESOURCELOCKED) => {
                    sleep(Duration::from_millis(500)).await;
                }
                declared => return declared.map(drop),
            }
        }
    };
    let failure = "gave no turn at the dead letters, which another command may be reading";
    broker.within(SETUP_TIMEOUT, failure, wait_for_turn).await
}

struct Pass {
    broker: Broker,
    connection: Connection,
    publisher: RabbitPublisher,
    letters: Scan,
    notes: Option<Scan>,
    notes_queue: ShortString,
    has_notes_queue: bool,
    page: HashMap<u64, BasicProperties>,
}

#[async_trait]
impl DeadLetters for Pass {
    async fn replayed(&mut self) -> Result<HashSet<String>, Error> {
        self.notes = Scan::start(&self.broker, &self.connection, self.notes_queue.as_str()).await?;
        let mut ids = HashSet::new();
        while let Some(notes) = &mut self.notes
            && let Some(note) = notes.next(&self.broker, &self.connection).await?
        {
            ids.extend(admin::ids_in(&note.data));
        }
        Ok(ids)
    }

    async fn read(&mut self) -> Result<Vec<Letter>, Error> {
        self.page.clear();
        let mut letters = Vec::new();
        while letters.len() < PAGE_LETTERS
            && let Some(delivery) = self.letters.next(&self.broker, &self.connection).await?
        {
            let (position, properties) =
                (letters.len() as u64, properties::of_replay(&delivery.properties));
            letters.push(Letter {
                envelope: properties::to_envelope(delivery.data, &properties),
                position,
            });
            self.page.insert(position, properties);
        }
        Ok(letters)
    }

    async fn replay(&mut self, letters: &[Letter]) -> Result<(), Error> {
        if !self.has_notes_queue {
            let declare = queues::declare_if_missing(&self.connection, &self.notes_queue);
            self.broker
                .within(SETUP_TIMEOUT, "cannot create the queue that records replays", declare)
                .await?;
            self.has_notes_queue = true;
        }
        let parcels = letters.iter().map(|Letter { envelope, position }| {
            let origin = envelope.header_text(header::ORIGIN).ok_or_else(|| {
                Error::config(
                    "a letter had no room for the name of its queue; send it there by hand",
                )
            })?;
            Ok(Parcel {
                routing_key: short("a queue's name", origin)?,
                body: envelope.body.as_deref().unwrap_or_default(),
                properties: self.page[position].clone(),
            })
        });
        let results = self.publisher.send(parcels.collect()).await;
        let note = admin::replay_note(letters, &results)
            .map(|note| Outgoing::new(self.notes_queue.as_str(), note));
        self.publisher.publish(note.as_slice()).await.into_iter().chain(results).collect()
    }

    /// Keeps the lock until all is back, so that the next reader sees it.
    async fn close(&mut self) {
        let put_back = async {
            for scan in self.notes.iter_mut().chain([&mut self.letters]) {
                scan.put_back(&self.connection).await?;
            }
            self.connection.close(NORMAL_CLOSE, "".into()).await
        };
        // A connection that is lost puts them back too.
        let _ = self.broker.within(SETUP_TIMEOUT, "", put_back).await;
    }
}

/// Takes the messages that a queue had at first.
struct Scan {
    queue: ShortString,
    /// How many no consumer has asked for yet.
    left: u32,
    /// Each has at most the largest prefetch there is.
    shares: Vec<Share>,
}

struct Share {
    channel: Channel,
    deliveries: Consumer,
    size: u16,
    read: u16,
}

impl Scan {
    async fn start(
        broker: &Broker,
        connection: &Connection,
        queue: &str,
    ) -> Result<Option<Self>, Error> {
        let queue = short("a queue's name", queue)?;
        let ready = broker
            .within(SETUP_TIMEOUT, "cannot find a queue", queues::find(connection, &queue))
            .await?;
        Ok(ready.map(|left| Self { queue, left, shares: Vec::new() }))
    }

    async fn next(
        &mut self,
        broker: &Broker,
        connection: &Connection,
    ) -> Result<Option<Delivery>, Error> {
        let next = async {
            if self.left > 0 && self.shares.last().is_none_or(|share| share.read == share.size) {
                self.take_share(connection).await?;
            }
            let Some(share) = self.shares.last_mut().filter(|share| share.read < share.size) else {
                return Ok(None);
            };
            share.read += 1;
            share.deliveries.try_next().await
        };
        broker
            .within(
                SETUP_TIMEOUT,
                "stopped delivering; another reader may have taken some letters",
                next,
            )
            .await
    }

    async fn take_share(&mut self, connection: &Connection) -> lapin::Result<()> {
        let (channel, size) =
            (connection.create_channel().await?, self.left.try_into().unwrap_or(u16::MAX));
        channel.basic_qos(size, BasicQosOptions::default()).await?;
        let deliveries = channel
            .basic_consume(
                self.queue.clone(),
                "".into(),
                BasicConsumeOptions::default(),
                FieldTable::default(),
            )
            .await?;
        self.shares.push(Share { channel, deliveries, size, read: 0 });
        self.left -= u32::from(size);
        Ok(())
    }

    async fn put_back(&mut self, connection: &Connection) -> lapin::Result<()> {
        while self.left > 0 && !self.shares.is_empty() {
            self.take_share(connection).await?;
        }
        let (counter, mut returned) = (connection.create_channel().await?, 0);
        for Share { channel, size, .. } in &self.shares {
            channel.close(NORMAL_CLOSE, "".into()).await?;
            returned += u32::from(*size);
            while queues::look_up(&counter, &self.queue).await? < returned {
                sleep(Duration::from_millis(20)).await;
            }
        }
        Ok(())
    }
}
