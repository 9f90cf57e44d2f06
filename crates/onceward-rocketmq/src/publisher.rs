use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use onceward_core::{Envelope, Error, MessageIds, Outgoing, Publisher};
use tokio::time::{Instant, sleep};

use crate::client::{Client, Route, code_of, lock};
use crate::proxy::{Address, RocketMqProxy, check_name};
use crate::{outbound, wire};

/// A call carries one message: the proxy would put a batch into one queue, whatever its keys.
const CALLS_AT_ONCE: usize = 32;
const BUSY_DELAYS_MS: [u64; 5] = [50, 200, 500, 1_000, 2_000];
const ROUTE_LIFETIME: Duration = Duration::from_secs(30);

/// Sends messages to RocketMQ topics, which must exist and be of the type `NORMAL`, `FIFO` or
/// `MIXED`.
///
/// Messages with one record key are sent in order, and the others side by side. It is the message
/// group where the topic has groups, and otherwise travels in the property `message_key`. The
/// headers `TAGS` and `KEYS` set the tag and the business keys. Clones share their connections.
#[derive(Clone)]
pub struct RocketMqPublisher {
    client: Arc<Client>,
    ids: MessageIds,
    routes: Arc<Mutex<HashMap<String, KnownRoute>>>,
}

struct KnownRoute {
    route: Arc<Route>,
    since: Instant,
}

struct Parcel<'a> {
    topic: &'a str,
    key: Option<&'a Bytes>,
    route: Arc<Route>,
    message: wire::Message,
}

impl RocketMqPublisher {
    /// A publisher at a proxy's `host:port`. It connects when first used, and again after a failure.
    pub fn new(proxy: impl Into<RocketMqProxy>) -> Self {
        Self {
            client: Arc::new(Client::new(proxy.into())),
            ids: MessageIds::default(),
            routes: Arc::default(),
        }
    }

    /// Sets the ids for messages that have none.
    #[must_use]
    pub fn message_ids(self, ids: MessageIds) -> Self {
        Self { ids, ..self }
    }

    pub(crate) async fn route(&self, topic: &str) -> Result<Arc<Route>, Error> {
        if let Some(known) = lock(&self.routes).get(topic)
            && known.since.elapsed() < ROUTE_LIFETIME
        {
            return Ok(known.route.clone());
        }
        check_name("topic", topic)?;
        let route = Arc::new(self.client.route(topic).await?);
        if route.writable.is_empty() || !(route.takes_normal || route.takes_fifo) {
            return Err(Error::config(format!(
                "the RocketMQ topic {topic:?} is read-only or takes no plain messages; use another, \
                 or run `mqadmin updateTopic -n NAME_SERVER -c CLUSTER -t {topic} -p 6 \
                 -a +message.type=NORMAL`"
            )));
        }
        let known = KnownRoute { route: route.clone(), since: Instant::now() };
        lock(&self.routes).insert(topic.to_owned(), known);
        Ok(route)
    }

    /// Sends dead letters, each with its body as it came if that was compressed.
    pub(crate) async fn send_letters(
        &self,
        topic: &str,
        letters: &[(Envelope, Option<Bytes>)],
    ) -> Vec<Result<(), Error>> {
        let route = self.route(topic).await;
        let parcels = letters.iter().map(|(letter, packed)| {
            let route = route.as_ref().map_err(copy)?.clone();
            let message = outbound::letter(topic, &route, letter.clone(), packed.clone())?;
            Ok(Parcel { topic, key: letter.record_key.as_ref(), route, message })
        });
        self.send(parcels.collect()).await
    }

    async fn send(&self, parcels: Vec<Result<Parcel<'_>, Error>>) -> Vec<Result<(), Error>> {
        let mut results = Vec::with_capacity(parcels.len());
        let mut lanes = HashMap::<_, Vec<_>>::new();
        for (place, parcel) in parcels.into_iter().enumerate() {
            match parcel {
                Ok(parcel) => {
                    let lane = (parcel.topic, parcel.key.map(|key| &key[..]).ok_or(place));
                    lanes.entry(lane).or_default().push((place, parcel));
                }
                Err(error) => results.push((place, Err(error))),
            }
        }
        let mut lanes: Vec<_> = lanes.into_values().collect();
        lanes.sort_by_key(|lane| lane[0].0);
        let outage = OnceLock::new();
        let sends: Vec<_> = lanes.into_iter().map(|lane| self.send_lane(lane, &outage)).collect();
        results.extend(stream::iter(sends).buffer_unordered(CALLS_AT_ONCE).concat().await);
        results.sort_by_key(|(place, _)| *place);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Stops at a failure, so that no message overtakes one that will be sent again. An `outage`
    /// stops every lane, or each would wait for a time-out of its own.
    async fn send_lane(
        &self,
        lane: Vec<(usize, Parcel<'_>)>,
        outage: &OnceLock<Error>,
    ) -> Vec<(usize, Result<(), Error>)> {
        let (mut results, mut refusal) = (Vec::new(), None);
        for (place, Parcel { topic, key, route, message }) in lane {
            if let Some(error) = refusal.as_ref().or(outage.get()) {
                let what = "a message was not sent, since an earlier one failed";
                results.push((place, Err(Error::backend(what, copy(error)))));
                continue;
            }
            // A proxy that runs inside a broker stores only there, so a key keeps to one proxy.
            let turn = key.map_or(place, |key| key.iter().map(|byte| usize::from(*byte)).sum());
            let proxy = &route.writable[turn % route.writable.len()];
            let result = match self.send_one(proxy, message).await {
                Ok(status) => self.client.check(status, &format!("store a message in {topic:?}")),
                Err(error) => {
                    outage.get_or_init(|| copy(&error));
                    Err(error)
                }
            };
            if let Err(error) = &result {
                lock(&self.routes).remove(topic);
                refusal = Some(copy(error));
            }
            results.push((place, result));
        }
        results
    }

    /// A broker turns away what has queued for 200 ms, so a short stall is waited out here.
    async fn send_one(
        &self,
        proxy: &Address,
        message: wire::Message,
    ) -> Result<Option<wire::Status>, Error> {
        let request = wire::SendMessageRequest { messages: vec![message] };
        let mut delays = BUSY_DELAYS_MS.into_iter().map(Duration::from_millis);
        loop {
            let wire::StatusResponse { status } =
                self.client.call(proxy, "SendMessage", request.clone()).await?;
            match delays.next() {
                Some(delay) if code_of(status.as_ref()) == wire::code::BUSY => sleep(delay).await,
                _ => return Ok(status),
            }
        }
    }
}

/// One failure can be the result of many messages.
fn copy(error: &Error) -> Error {
    match error {
        Error::Backend { context, cause, .. } => Error::backend(context, cause.to_string()),
        other => Error::config(other.to_string()),
    }
}

#[async_trait]
impl Publisher for RocketMqPublisher {
    async fn publish(&self, messages: &[Outgoing]) -> Vec<Result<(), Error>> {
        let mut routes = HashMap::new();
        for Outgoing { destination, .. } in messages {
            if !routes.contains_key(destination) {
                routes.insert(destination, self.route(destination).await);
            }
        }
        let parcels = messages.iter().map(|Outgoing { destination: topic, envelope, .. }| {
            let route = routes[topic].as_ref().map_err(copy)?.clone();
            let mut stamped = envelope.clone();
            self.ids.stamp(&mut stamped);
            let message = outbound::message(topic, &route, &stamped)?;
            Ok(Parcel { topic, key: envelope.record_key.as_ref(), route, message })
        });
        self.send(parcels.collect()).await
    }
}

impl fmt::Debug for RocketMqPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RocketMqPublisher").field(&self.client.proxy).finish()
    }
}
