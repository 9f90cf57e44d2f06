//! A span for each call of the handler, and the W3C trace context that travels in headers.

use std::sync::Arc;

use tracing::field::Empty;
use tracing::{Instrument, Span};

use crate::message::Arrival;
use crate::{Envelope, Message, Reason};

const TRACE_PARENT: &str = "traceparent";
const TRACE_STATE: &str = "tracestate";

tokio::task_local! {
    static HANDLED: Option<Arc<Arrival>>;
}

pub(crate) struct Trace {
    pub(crate) span: Span,
    /// The message whose context is passed on. A batch has no one parent.
    parent: Option<Arc<Arrival>>,
}

impl Trace {
    /// The fields follow OpenTelemetry's conventions for messaging.
    pub(crate) fn start<T>(consumer: &str, messages: &[Message<T>]) -> Self {
        let only = messages.first().filter(|_| messages.len() == 1);
        let first = messages.first().map(Message::origin);
        let shared = || {
            first.filter(|first| {
                messages
                    .iter()
                    .map(Message::origin)
                    .all(|origin| (origin.broker, &origin.name) == (first.broker, &first.name))
            })
        };
        let span = tracing::info_span!(
            "process",
            otel.name = shared().map(|origin| format!("process {}", origin.name)),
            otel.kind = "consumer",
            otel.status_code = Empty,
            "error.type" = Empty,
            "messaging.operation.type" = "process",
            messaging.operation.name = "process",
            messaging.system = shared().map(|origin| origin.broker),
            messaging.destination.name = shared().map(|origin| &*origin.name),
            messaging.consumer.group.name = consumer,
            messaging.batch.message_count = only.is_none().then_some(messages.len() as i64),
            // As the key has it: bounded, and safe in a log.
            messaging.message.id =
                only.and_then(|message| message.key().as_str().rsplit(':').next()),
            messaging.destination.partition.id =
                only.and_then(|message| message.origin().partition).map(tracing::field::display),
            messaging.kafka.offset = only
                .map(Message::origin)
                .filter(|origin| origin.broker == "kafka")
                .and_then(|origin| origin.offset),
        );
        #[cfg(feature = "opentelemetry")]
        super::opentelemetry::join_senders(&span, messages);
        let traced = only.filter(|message| message.envelope().header(TRACE_PARENT).is_some());
        Self { span, parent: traced.map(|message| message.arrival().clone()) }
    }

    pub(crate) fn around<F: Future>(&self, call: F) -> impl Future<Output = F::Output> + use<F> {
        HANDLED.scope(self.parent.clone(), call.instrument(self.span.clone()))
    }

    pub(crate) fn fail(&self, reason: Reason) {
        self.span.record("otel.status_code", "error").record("error.type", reason.as_str());
    }
}

impl Envelope {
    /// Adds the W3C trace context of the running handler, unless there is a `traceparent` already.
    /// The outbox and Kafka transactions do this by themselves.
    ///
    /// With the feature `opentelemetry` the context is the current span's, also outside a handler.
    /// Without, it is the handled message's own.
    #[must_use]
    pub fn with_current_trace(self) -> Self {
        #[cfg(feature = "opentelemetry")]
        let this = self.unless_traced(super::opentelemetry::with_current_span);
        #[cfg(not(feature = "opentelemetry"))]
        let this = self;
        this.unless_traced(|mut envelope| {
            if let Ok(Some(handled)) = HANDLED.try_with(Clone::clone) {
                let headers = handled.delivery.envelope.headers.iter();
                let context = headers
                    .filter(|header| header.name == TRACE_PARENT || header.name == TRACE_STATE);
                envelope.headers.extend(context.cloned());
            }
            envelope
        })
    }

    fn unless_traced(self, trace: impl FnOnce(Self) -> Self) -> Self {
        if self.header(TRACE_PARENT).is_some() { self } else { trace(self) }
    }
}
