//! Reads a queue through one session after another.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use onceward_core::source::{
    Delivery, Event, Origin, Receipt, Redelivery, Revocation, Room, Subscription,
};
use onceward_core::{DeadLetter, Error, HeaderValue};
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::RabbitPublisher;
use crate::properties::{self, DELIVERY_COUNT, Native};
use crate::publisher::Parcel;
use crate::session::{Plan, Session};

const RECONNECT_DELAYS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
/// Just over the default handler time-out.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(35);
const NEAR_DELIVERY_LIMIT: i64 = 15;

pub(crate) struct Reader {
    shared: Arc<Shared>,
    /// On a connection of its own: an alarm blocks one that publishes, acks included.
    dead_letters: RabbitPublisher,
    pump: AbortOnDropHandle<()>,
}

struct Shared {
    plan: Plan,
    state: Mutex<State>,
    filled: Notify,
}

struct State {
    /// The latest, which may be dead.
    session: Arc<Session>,
    events: VecDeque<Event>,
    deliveries: VecDeque<Delivery>,
}

impl Reader {
    pub(crate) async fn start(plan: Plan) -> Result<Self, Error> {
        let session = Arc::new(Session::open(&plan, 0).await?);
        let dead_letters = RabbitPublisher::at(plan.broker.clone());
        let state =
            Mutex::new(State { session, events: VecDeque::new(), deliveries: VecDeque::new() });
        let shared = Arc::new(Shared { plan, state, filled: Notify::new() });
        let pump = AbortOnDropHandle::new(tokio::spawn(shared.clone().pump().in_current_span()));
        Ok(Self { shared, dead_letters, pump })
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn session(&self) -> Arc<Session> {
        self.lock().session.clone()
    }

    fn report(&self, event: Event) {
        self.lock().events.push_back(event);
        self.filled.notify_one();
    }

    async fn pump(self: Arc<Self>) {
        loop {
            let session = self.session();
            let ending = self.read(&session).await;
            let (guard, stopped) = oneshot::channel::<()>();
            self.lock().deliveries.clear();
            self.report(Event::Revoked(Revocation::new(session.stream, guard)));
            self.report(Event::Disconnected(ending));
            // A channel whose consumer was cancelled still takes the acks of running handlers.
            if session.is_connected() {
                let _ = timeout(HANDOVER_TIMEOUT, stopped).await;
            }
            session.close().await;
            let next = self.reconnect(session.stream + 1).await;
            self.lock().session = Arc::new(next);
            self.report(Event::Reconnected);
        }
    }

    /// Returns why the deliveries ended.
    async fn read(&self, session: &Session) -> Error {
        let Plan { broker, queue, .. } = &self.plan;
        let (mut deliveries, origin) =
            (session.deliveries.clone(), Origin::new("rabbitmq", queue.as_str()));
        let mut has_warned = false;
        loop {
            let lapin::message::Delivery {
                delivery_tag,
                exchange,
                routing_key,
                redelivered,
                properties,
                data,
                ..
            } = match deliveries.next().await {
                Some(Ok(delivery)) => delivery,
                Some(Err(error)) => return broker.error("closed the channel", error),
                None => return broker.error("cancelled the consumer", "its queue may be gone"),
            };
            let envelope = properties::to_envelope(data, &properties);
            if let Some(&HeaderValue::Integer(count @ NEAR_DELIVERY_LIMIT..)) =
                envelope.header(DELIVERY_COUNT)
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!(
                    %origin,
                    count,
                    "a message nears the default delivery limit of 20, where a quorum queue drops it; \
                     give the queue a dead-letter exchange or a delivery limit of -1"
                );
            }
            session.unacked().insert(delivery_tag, Native { properties, exchange, routing_key });
            let redelivery = if redelivered { Redelivery::Yes } else { Redelivery::No };
            let receipt = Receipt { stream: session.stream, position: delivery_tag };
            self.lock().deliveries.push_back(Delivery::new(
                envelope,
                origin.clone(),
                redelivery,
                receipt,
            ));
            self.filled.notify_one();
        }
    }

    async fn reconnect(&self, stream: u64) -> Session {
        let (mut delay, longest) = RECONNECT_DELAYS;
        let mut last_failure = String::new();
        loop {
            sleep(delay).await;
            match Session::open(&self.plan, stream).await {
                Ok(session) => return session,
                Err(error) if error.to_string() == last_failure => {}
                Err(error) => {
                    last_failure = error.to_string();
                    self.report(Event::Disconnected(error));
                }
            }
            delay = longest.min(delay * 2);
        }
    }
}

#[async_trait]
impl Subscription for Reader {
    async fn receive(&self, room: Room) -> Result<Event, Error> {
        loop {
            {
                let mut state = self.shared.lock();
                if let Some(event) = state.events.pop_front() {
                    return Ok(event);
                }
                let deliveries = room.fill(|| state.deliveries.pop_front());
                if !deliveries.is_empty() {
                    return Ok(Event::Deliveries(deliveries));
                }
            }
            self.shared.filled.notified().await;
        }
    }

    async fn settle(&self, receipts: &[Receipt]) {
        let session = self.shared.session();
        let current = receipts.iter().filter(|receipt| receipt.stream == session.stream);
        session.ack(current.map(|receipt| receipt.position).collect()).await;
    }

    async fn park(&self, letters: &[DeadLetter]) -> Vec<Result<(), Error>> {
        let (session, plan) = (self.shared.session(), &self.shared.plan);
        let parcels = letters.iter().map(|letter| {
            let Delivery { envelope, receipt, .. } = letter.delivery();
            let native = session
                .unacked()
                .get(&receipt.position)
                .filter(|_| receipt.stream == session.stream)
                .cloned();
            let native = native
                .ok_or_else(|| plan.broker.error("took the message back", "its channel closed"))?;
            Ok(Parcel {
                routing_key: plan.dead_letter_queue.clone(),
                body: envelope.body.as_deref().unwrap_or_default(),
                properties: properties::of_letter(letter, &native, session.frame_max()),
            })
        });
        self.dead_letters.send(parcels.collect()).await
    }

    async fn lag(&self) -> Option<u64> {
        self.shared.session().lag().await
    }

    async fn close(&self) {
        self.pump.abort();
        self.shared.session().close().await;
    }
}
