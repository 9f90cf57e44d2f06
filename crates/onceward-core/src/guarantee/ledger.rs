//! Turns many messages' calls to the store into few: whatever is waiting goes in one batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::Error;
use crate::dead_letter::clean;
use crate::scheduler::Backoff;
use crate::store::{Claim, Claimed, DedupStore, Update};

/// A store that takes longer than this to answer counts as down.
pub(super) const STORE_TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_BATCH: usize = 256;
const CALLS_IN_FLIGHT: usize = 2;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const SWEEP_BREATHER: Duration = Duration::from_millis(20);

type Request<Question, Answer> = (Question, oneshot::Sender<Answer>);

#[derive(Clone)]
pub(crate) struct Ledger {
    store: Arc<dyn DedupStore>,
    claims: mpsc::UnboundedSender<Request<Claim, Claimed>>,
    updates: mpsc::UnboundedSender<Request<Update, bool>>,
    stuck_writes: Arc<AtomicUsize>,
}

impl Ledger {
    /// The ledger answers for as long as the future is polled.
    pub(crate) fn new(store: Arc<dyn DedupStore>) -> (Self, BoxFuture<'static, ()>) {
        let (claims, claim_requests) = mpsc::unbounded_channel();
        let (updates, update_requests) = mpsc::unbounded_channel();
        let ledger = Self { store: store.clone(), claims, updates, stuck_writes: Arc::default() };
        let service = async move {
            let store = &*store;
            futures_util::future::join3(
                serve(claim_requests, |batch| async move { store.claim(&batch).await }),
                serve(update_requests, |batch| async move { store.update(&batch).await }),
                sweep(store),
            )
            .await;
        };
        (ledger, service.boxed())
    }

    pub(crate) async fn open(&self) -> Result<(), Error> {
        self.store.open().await
    }

    /// `None` means that the store is down, and may or may not have taken the claim.
    pub(super) fn claim(&self, claim: Claim) -> impl Future<Output = Option<Claimed>> + use<> {
        ask(&self.claims, claim)
    }

    pub(super) fn try_update(&self, update: Update) -> impl Future<Output = Option<bool>> + use<> {
        ask(&self.updates, update)
    }

    /// Repeats an update until the store answers. Meanwhile the ledger is stuck.
    pub(crate) async fn update(&self, update: Update) -> bool {
        let mut stuck = None;
        let mut failures = 0_u32;
        loop {
            if let Some(accepted) = self.try_update(update.clone()).await {
                return accepted;
            }
            stuck.get_or_insert_with(|| Stuck::new(&self.stuck_writes));
            failures = failures.saturating_add(1);
            sleep(Backoff::OUTAGE.delay(failures)).await;
        }
    }

    /// Whether an outcome is waiting for the store. Nothing should start until it is written.
    pub(crate) fn is_stuck(&self) -> bool {
        self.stuck_writes.load(Ordering::Relaxed) > 0
    }
}

struct Stuck<'a>(&'a AtomicUsize);

impl<'a> Stuck<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Stuck<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

fn ask<Q, A>(
    requests: &mpsc::UnboundedSender<Request<Q, A>>,
    question: Q,
) -> impl Future<Output = Option<A>> + use<Q, A> {
    let (reply, answer) = oneshot::channel();
    // If the service has ended, the dropped reply says so.
    let _ = requests.send((question, reply));
    answer.map(Result::ok)
}

async fn serve<Q, A, F: Future<Output = Result<Vec<A>, Error>>>(
    mut requests: mpsc::UnboundedReceiver<Request<Q, A>>,
    call: impl Fn(Vec<Q>) -> F,
) {
    let batches = stream::poll_fn(|context| {
        let mut batch = Vec::new();
        let count = requests.poll_recv_many(context, &mut batch, LARGEST_BATCH);
        count.map(|count| (count > 0).then_some(batch))
    });
    let answer = |batch: Vec<Request<Q, A>>| {
        let (questions, replies): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        timeout(STORE_TIMEOUT, call(questions)).map(|result| match result {
            Ok(Ok(answers)) if answers.len() == replies.len() => {
                for (reply, answer) in replies.into_iter().zip(answers) {
                    let _ = reply.send(answer);
                }
            }
            Ok(Ok(_)) => warn_down(&"it gave the wrong number of answers"),
            Ok(Err(error)) => warn_down(&error),
            Err(_) => warn_down(&"it did not answer in time"),
        })
    };
    batches.for_each_concurrent(CALLS_IN_FLIGHT, answer).await;
}

async fn sweep(store: &dyn DedupStore) {
    loop {
        let result = timeout(STORE_TIMEOUT, store.sweep()).await;
        if let Ok(Err(error)) = &result {
            tracing::warn!(
                error = clean(&error.to_string()),
                "expired records could not be deleted"
            );
        }
        sleep(if matches!(result, Ok(Ok(true))) { SWEEP_BREATHER } else { SWEEP_INTERVAL }).await;
    }
}

pub(super) fn warn_down(error: &dyn std::fmt::Display) {
    tracing::warn!(error = clean(&error.to_string()), "the store failed; messages are held");
}
