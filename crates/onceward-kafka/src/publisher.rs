use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use onceward_core::{Error, Outgoing, Publisher};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryFuture, FutureProducer};

use crate::options::{Complaints, Options};
use crate::{record, topics};

/// Sends messages to Kafka topics: idempotently, and with keys partitioned as Java's client does.
///
/// An envelope's message id travels in the header `message_id`. Clones share one producer.
#[derive(Clone)]
pub struct KafkaPublisher {
    producer: FutureProducer<Complaints>,
    options: Arc<Options>,
}

/// Sets up a [`KafkaPublisher`].
#[derive(Clone, Debug)]
#[must_use]
pub struct KafkaPublisherBuilder(pub(crate) Options);

impl KafkaPublisherBuilder {
    /// Sets a librdkafka option. One that would lose messages is refused by [`Self::build`].
    pub fn option(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.set(name.into(), value.into());
        self
    }

    /// Checks the options. The publisher connects in the background.
    pub fn build(self) -> Result<KafkaPublisher, Error> {
        self.0.check()?;
        let producer = self.0.producer().create_with_context(Complaints::default());
        let producer = producer.map_err(|error| self.0.creation_error(error))?;
        Ok(KafkaPublisher { producer, options: Arc::new(self.0) })
    }
}

impl KafkaPublisher {
    /// Starts to build a publisher for these bootstrap servers.
    pub fn builder(servers: impl Into<String>) -> KafkaPublisherBuilder {
        KafkaPublisherBuilder(Options::new(servers.into()))
    }

    /// Waits while the client's queue is full, so that later messages cannot overtake this one.
    async fn enqueue(&self, message: &Outgoing) -> Result<DeliveryFuture, Error> {
        topics::check_name(&message.destination)?;
        let mut record = record::to_record(&message.destination, &message.envelope);
        loop {
            match self.producer.send_result(record) {
                Ok(delivery) => return Ok(delivery),
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), returned)) => {
                    record = returned
                }
                Err((error, _)) => return Err(self.error(message, error)),
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    fn error(&self, message: &Outgoing, cause: KafkaError) -> Error {
        self.options
            .error(&format!("did not confirm a message for {:?}", message.destination), cause)
    }
}

#[async_trait]
impl Publisher for KafkaPublisher {
    async fn publish(&self, messages: &[Outgoing]) -> Vec<Result<(), Error>> {
        let mut confirms = Vec::with_capacity(messages.len());
        for message in messages {
            let delivery = self.enqueue(message).await;
            confirms.push(async move {
                match delivery?.await {
                    Ok(Ok(_)) => Ok(()),
                    Ok(Err((error, _))) => Err(self.error(message, error)),
                    Err(_) => Err(self.error(message, KafkaError::Canceled)),
                }
            });
        }
        join_all(confirms).await
    }
}

impl fmt::Debug for KafkaPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaPublisher").finish_non_exhaustive()
    }
}
