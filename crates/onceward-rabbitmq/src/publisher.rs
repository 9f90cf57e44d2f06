use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation, Connection};
use onceward_core::{Error, MessageIds, Outgoing, Publisher};
use tokio::sync::Mutex;

use crate::broker::{Broker, SETUP_TIMEOUT, short};
use crate::properties;

/// A memory or disk alarm blocks publishers for as long as it lasts.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(30);
const WINDOW: usize = 1_000;

/// Sends persistent messages to RabbitMQ and waits for their confirms. One that reaches no queue
/// has failed.
///
/// A destination is a routing key, which on the default exchange is a queue's name. An envelope's
/// record key travels in the header `message_key`. Clones share one connection.
#[derive(Clone)]
pub struct RabbitPublisher {
    broker: Broker,
    exchange: String,
    ids: MessageIds,
    line: Arc<Mutex<Option<Line>>>,
}

struct Line {
    connection: Connection,
    channel: Channel,
}

pub(crate) struct Parcel<'a> {
    pub(crate) routing_key: ShortString,
    pub(crate) body: &'a [u8],
    pub(crate) properties: BasicProperties,
}

impl RabbitPublisher {
    /// A publisher at a URL such as `amqp://user:password@host:5672/vhost`. It connects when first
    /// used, and again after a failure.
    pub fn new(url: impl Into<String>) -> Self {
        Self::at(Broker::new(url.into()))
    }

    pub(crate) fn at(broker: Broker) -> Self {
        Self { broker, exchange: String::new(), ids: MessageIds::default(), line: Arc::default() }
    }

    /// Trusts the certificates in this PEM text, beside the system's. The URL must be `amqps://`.
    #[cfg(feature = "tls")]
    #[must_use]
    pub fn tls_with_ca(self, pem: impl AsRef<[u8]>) -> Self {
        Self { broker: self.broker.with_ca(pem.as_ref()), ..self }
    }

    /// Sends through this exchange instead of the default one.
    #[must_use]
    pub fn exchange(self, exchange: impl Into<String>) -> Self {
        Self { exchange: exchange.into(), ..self }
    }

    /// Sets the ids for messages that have none.
    #[must_use]
    pub fn message_ids(self, ids: MessageIds) -> Self {
        Self { ids, ..self }
    }

    pub(crate) async fn send(
        &self,
        parcels: Vec<Result<Parcel<'_>, Error>>,
    ) -> Vec<Result<(), Error>> {
        let mut kept = self.line.lock().await;
        let mut failures = Vec::with_capacity(parcels.len());
        for window in parcels.chunks(WINDOW) {
            // Taken out, so that a call that fails or is cancelled leaves no stray confirms behind.
            match self.send_window(kept.take(), window).await {
                Ok((line, refusals)) => {
                    *kept = Some(line);
                    failures.extend(refusals.into_iter().map(|refusal| refusal.map(str::to_owned)));
                }
                Err(error) => {
                    failures.resize(parcels.len(), Some(error.to_string()));
                    break;
                }
            }
        }
        let result = |(parcel, failure): (Result<Parcel<'_>, Error>, Option<String>)| {
            let what =
                format!("RabbitMQ did not store a message for {:?}", parcel?.routing_key.as_str());
            failure.map_or(Ok(()), |cause| Err(Error::backend(what, cause)))
        };
        parcels.into_iter().zip(failures).map(result).collect()
    }

    async fn send_window(
        &self,
        line: Option<Line>,
        window: &[Result<Parcel<'_>, Error>],
    ) -> Result<(Line, Vec<Option<&'static str>>), Error> {
        let exchange = short("an exchange's name", &self.exchange)?;
        let line = match line.filter(|line| line.channel.status().connected()) {
            Some(line) => line,
            None => self.connect().await?,
        };
        let refusals = self
            .broker
            .within(CONFIRM_TIMEOUT, "gave no confirm", line.publish(exchange, window))
            .await?;
        Ok((line, refusals))
    }

    async fn connect(&self) -> Result<Line, Error> {
        let connection = self.broker.connect("onceward publisher").await?;
        let open = async {
            let channel = connection.create_channel().await?;
            channel.confirm_select(ConfirmSelectOptions::default()).await.map(|()| channel)
        };
        let channel = self.broker.within(SETUP_TIMEOUT, "opened no channel", open).await?;
        Ok(Line { connection, channel })
    }
}

impl Line {
    /// Says for each parcel why it was not stored, if it was not.
    async fn publish(
        &self,
        exchange: ShortString,
        window: &[Result<Parcel<'_>, Error>],
    ) -> lapin::Result<Vec<Option<&'static str>>> {
        let mandatory = BasicPublishOptions { mandatory: true, ..BasicPublishOptions::default() };
        let frame_max = self.connection.configuration().frame_max() as usize;
        let mut refusals = vec![Some("its headers do not fit into one frame"); window.len()];
        let mut confirms = Vec::new();
        for (place, parcel) in window.iter().enumerate() {
            if let Ok(Parcel { routing_key, body, properties }) = parcel
                && properties::frame_size(properties) <= frame_max
            {
                let publish = self.channel.basic_publish(
                    exchange.clone(),
                    routing_key.clone(),
                    mandatory,
                    body,
                    properties.clone(),
                );
                confirms.push((place, routing_key, publish.await?));
            }
        }
        // lapin attaches a return to whichever confirm comes next, so it is matched by routing key.
        let (mut unroutable, mut confirmed) = (HashSet::new(), Vec::new());
        for (place, routing_key, confirm) in confirms {
            let confirmation: Confirmation = confirm.await?;
            confirmed.push((place, routing_key, confirmation.is_ack()));
            unroutable.extend(
                confirmation.take_message().map(|returned| returned.routing_key.to_string()),
            );
        }
        for (place, routing_key, is_ack) in confirmed {
            refusals[place] = match is_ack {
                _ if unroutable.contains(routing_key.as_str()) => {
                    Some("it reached no queue; declare or bind one")
                }
                false => Some("the broker refused it; the queue may be full"),
                true => None,
            };
        }
        Ok(refusals)
    }
}

#[async_trait]
impl Publisher for RabbitPublisher {
    async fn open(&self) -> Result<(), Error> {
        let mut kept = self.line.lock().await;
        if kept.is_none() {
            *kept = Some(self.connect().await?);
        }
        Ok(())
    }

    async fn publish(&self, messages: &[Outgoing]) -> Vec<Result<(), Error>> {
        let parcels = messages.iter().map(|message| {
            Ok(Parcel {
                routing_key: short("a routing key", &message.destination)?,
                body: message.envelope.body.as_deref().unwrap_or_default(),
                properties: properties::of_envelope(
                    &message.envelope,
                    &self.ids.stamp(&mut message.envelope.clone()),
                )?,
            })
        });
        self.send(parcels.collect()).await
    }
}

impl fmt::Debug for RabbitPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RabbitPublisher").field(&self.broker).field(&self.exchange).finish()
    }
}
