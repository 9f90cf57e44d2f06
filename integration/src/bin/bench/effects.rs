//! Counts, checks and times the effects of a handler that does nothing else.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use onceward_integration::eventually;

use crate::backlog::{self, Shape};

#[derive(Default)]
pub(crate) struct Effects {
    expected: usize,
    count: AtomicUsize,
    /// A repeat cannot stand in for a loss.
    sum_of_ids: AtomicU64,
    first: OnceLock<Instant>,
    last: OnceLock<Instant>,
}

fn weight(id: &[u8]) -> u64 {
    id.first_chunk().map_or(0, |start| u64::from_le_bytes(*start))
}

impl Effects {
    pub(crate) fn record(&self, id: &[u8]) {
        self.sum_of_ids.fetch_add(weight(id), Ordering::Relaxed);
        match self.count.fetch_add(1, Ordering::Relaxed) + 1 {
            1 => _ = self.first.set(Instant::now()),
            count if count == self.expected => _ = self.last.set(Instant::now()),
            _ => {}
        }
    }

    /// Runs a consumer until every message has had its effect, and returns the messages a second.
    pub(crate) async fn rate<F>(shape: Shape, consume: impl FnOnce(Arc<Self>) -> F) -> f64
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let effects = Arc::new(Self { expected: shape.count, ..Self::default() });
        let consumer = tokio::spawn(consume(effects.clone()));
        eventually("every message has had its effect", async || {
            effects.last.get().is_some() || consumer.is_finished()
        })
        .await;
        consumer.abort();
        if let Ok(ending) = consumer.await {
            panic!("the consumer ended early: {ending:?}");
        }
        let sum = shape
            .numbers()
            .map(|number| weight(backlog::id(number).as_bytes()))
            .fold(0, u64::wrapping_add);
        assert_eq!(
            (effects.count.load(Ordering::Relaxed), effects.sum_of_ids.load(Ordering::Relaxed)),
            (shape.count, sum)
        );
        shape.count as f64
            / (*effects.last.get().unwrap() - *effects.first.get().unwrap()).as_secs_f64()
    }
}
