//! librdkafka's producer, plain and in transactions.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use onceward_core::{Error, Outgoing};
use rdkafka::consumer::ConsumerGroupMetadata;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryFuture, FutureProducer, Producer as _};
use rdkafka::{ClientConfig, TopicPartitionList};
use tokio::runtime::Handle;

use crate::options::{Complaints, Options};
use crate::{record, topics};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Producer {
    client: FutureProducer<Complaints>,
    options: Arc<Options>,
}

impl Producer {
    pub(crate) fn new(options: &Options) -> Result<Self, Error> {
        Self::with(options, &options.producer())
    }

    fn with(options: &Options, config: &ClientConfig) -> Result<Self, Error> {
        options.check()?;
        let client = config
            .create_with_context(Complaints::default())
            .map_err(|error| options.creation_error(error))?;
        Ok(Self { client, options: Arc::new(options.clone()) })
    }

    pub(crate) async fn send(&self, messages: &[Outgoing]) -> Vec<Result<(), Error>> {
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

    /// Waits while the client's queue is full, so that later messages cannot overtake this one.
    async fn enqueue(&self, message: &Outgoing) -> Result<DeliveryFuture, Error> {
        topics::check_name(&message.destination)?;
        let mut record = record::to_record(&message.destination, &message.envelope);
        loop {
            match self.client.send_result(record) {
                Ok(delivery) => return Ok(delivery),
                Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), returned)) => {
                    record = returned
                }
                Err((error, _)) => return Err(self.error(message, error)),
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// The client can ignore this call's time-out, so it runs on a thread that can be left behind.
    fn send_offsets(&self, progress: Arc<Progress>) -> KafkaResult<()> {
        let (client, (reply, result)) = (self.client.clone(), mpsc::channel());
        let send = move || {
            let Progress { offsets, group } = &*progress;
            reply.send(patiently(|| {
                client.send_offsets_to_transaction(offsets, group, CALL_TIMEOUT)
            }))
        };
        std::thread::Builder::new().spawn(send).map_err(|_| KafkaError::Canceled)?;
        result
            .recv_timeout(CALL_TIMEOUT)
            .unwrap_or(Err(KafkaError::Global(RDKafkaErrorCode::OperationTimedOut)))
    }

    fn error(&self, message: &Outgoing, cause: KafkaError) -> Error {
        self.options
            .error(&format!("did not confirm a message for {:?}", message.destination), cause)
    }
}

/// Runs one transaction at a time. Its calls block, and need a tokio runtime's context.
pub(crate) struct Transactor {
    producer: Producer,
    transactional_id: String,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    New,
    Ready,
    /// The last transaction was neither committed nor aborted for certain.
    InDoubt,
}

/// How far a member of a group has come.
pub(crate) struct Progress {
    pub(crate) offsets: TopicPartitionList,
    pub(crate) group: ConsumerGroupMetadata,
}

pub(crate) struct Failure {
    pub(crate) error: Error,
    /// Otherwise it may yet turn out to have committed.
    pub(crate) is_aborted: bool,
}

impl Transactor {
    pub(crate) fn new(options: &Options, transactional_id: &str) -> Result<Self, Error> {
        let producer = Producer::with(options, &options.transactional_producer(transactional_id))?;
        Ok(Self { producer, transactional_id: transactional_id.to_owned(), state: State::New })
    }

    /// Ends what an earlier producer with this id left open, and shuts that producer out.
    pub(crate) fn init(&mut self) -> Result<(), Error> {
        let options = self.producer.options.clone();
        if self.state == State::InDoubt {
            // Starting again would in turn shut out the successor.
            if let Some((RDKafkaErrorCode::Fenced | RDKafkaErrorCode::ProducerFenced, why)) =
                self.producer.client.client().fatal_error()
            {
                return Err(options.error("has fenced this producer", why));
            }
            *self = Self::new(&options, &self.transactional_id)?;
        }
        if self.state == State::New {
            self.producer
                .client
                .init_transactions(CALL_TIMEOUT)
                .map_err(|error| options.error("cannot run transactions", error))?;
            self.state = State::Ready;
        }
        Ok(())
    }

    pub(crate) fn commit(
        &mut self,
        messages: &[Outgoing],
        offsets: Option<&Arc<Progress>>,
    ) -> Result<(), Failure> {
        match self.commit_once(messages, offsets) {
            // A refused record leaves a gap in its partition's sequence. The next transaction finds it, is
            // purged through no fault of its own, and mends it with its abort.
            Err(Failure { error, is_aborted: true }) if is_purge(&error) => {
                self.commit_once(messages, offsets)
            }
            result => result,
        }
    }

    fn commit_once(
        &mut self,
        messages: &[Outgoing],
        offsets: Option<&Arc<Progress>>,
    ) -> Result<(), Failure> {
        self.init().map_err(|error| Failure { error, is_aborted: false })?;
        let Producer { client, options } = &self.producer;
        let failed = |error| options.error("did not commit a transaction", error);
        let attempt = || {
            client.begin_transaction().map_err(failed)?;
            // Before the commit, whose own flush waits in steps of 100 ms.
            let results = Handle::current().block_on(self.producer.send(messages));
            // One refusal purges the other messages, whose errors say nothing.
            if let Some(error) = results.into_iter().filter_map(Result::err).min_by_key(is_purge) {
                return Err(error);
            }
            if let Some(progress) = offsets {
                self.producer.send_offsets(progress.clone()).map_err(failed)?;
            }
            patiently(|| client.commit_transaction(CALL_TIMEOUT)).map_err(failed)
        };
        let Err(error) = attempt() else { return Ok(()) };
        let is_aborted = patiently(|| client.abort_transaction(CALL_TIMEOUT)).is_ok();
        if !is_aborted {
            self.state = State::InDoubt;
        }
        Err(Failure { error, is_aborted })
    }
}

fn is_purge(error: &Error) -> bool {
    let Error::Backend { cause, .. } = error else { return false };
    let code = cause.downcast_ref().and_then(KafkaError::rdkafka_error_code);
    matches!(code, Some(RDKafkaErrorCode::PurgeQueue | RDKafkaErrorCode::PurgeInflight))
}

fn patiently(call: impl Fn() -> KafkaResult<()>) -> KafkaResult<()> {
    let deadline = Instant::now() + CALL_TIMEOUT;
    loop {
        match call() {
            Err(KafkaError::Transaction(error))
                if error.is_retriable() && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(50));
            }
            result => return result,
        }
    }
}
