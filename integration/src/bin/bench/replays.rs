//! The same messages twice: first new, then as duplicates.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use onceward::memory::MemoryStore;
use onceward::store::DedupStore;
use onceward::{Bytes, Consumer, Inbox, Message, Raw, RedisStore, SqlStore, Status};
use onceward_examples::orders::PlaceOrder;
use onceward_integration::books::Books;
use onceward_integration::feed::Broker;
use onceward_integration::on_pool;

use crate::backlog::{Backlog, Shape};
use crate::empty::{consumer, new_redis};
use crate::measure::{Bench, Goal, Series};

#[derive(Clone, Copy)]
enum Store {
    Postgres,
    MySql,
    Sqlite,
    SqlLeases,
    Redis,
    Memory,
}

pub(crate) async fn on_each_store(bench: &Bench) {
    for (store, name, count) in [
        (Store::Postgres, "orders, PostgreSQL", 20_000),
        (Store::MySql, "orders, MySQL", 6_000),
        (Store::Sqlite, "orders, SQLite", 10_000),
        (Store::SqlLeases, "empty handler, leased on PostgreSQL", 20_000),
        (Store::Redis, "empty handler, Redis", 100_000),
        (Store::Memory, "empty handler, memory", 250_000),
    ] {
        let (backlog, first_times) =
            (Shape::of(count).on(Broker::Kafka).await, RefCell::new(Vec::new()));
        let run = async |store| {
            let [new, replayed] = new_then_replayed(store, &backlog).await;
            first_times.borrow_mut().push(new);
            replayed
        };
        let [replayed] = bench.interleave([store], run).await;
        let new = Series::from_iter(first_times.take());
        bench.row(
            &format!("Replay, {name}"),
            &replayed,
            ("The same when new", &new),
            Goal::TimesAtLeast(1.0),
        );
    }
}

async fn new_then_replayed(store: Store, backlog: &Backlog) -> [f64; 2] {
    let (count, redis) = (backlog.shape.count as u64, new_redis().await);
    let books = match store {
        Store::MySql => Books::on_mysql().await,
        Store::Sqlite => Books::on_sqlite().await,
        _ => Books::on_postgres().await,
    };
    let leases: Option<Arc<dyn DedupStore>> = match store {
        Store::SqlLeases => {
            Some(on_pool!(&books.pool, pool => Arc::new(SqlStore::new(pool.clone()))))
        }
        Store::Redis => Some(Arc::new(RedisStore::new(&redis.url))),
        Store::Memory => Some(Arc::new(MemoryStore::new())),
        _ => None,
    };
    let build = || match leases.clone() {
        Some(leases) => {
            consumer(backlog).codec(Raw).leased(leases, async |_: Message<Bytes>| Ok(()))
        }
        None => {
            on_pool!(&books.pool, pool => consumer(backlog).transactional(Inbox::new(pool.clone()), PlaceOrder::default()))
        }
    };
    let rates = [rate(build(), (count, 0)).await, rate(build(), (0, count)).await];
    assert_eq!(books.rows().await as u64, if leases.is_some() { 0 } else { count });
    rates
}

/// `expected` is how many are applied, and how many are duplicates.
async fn rate(consumer: Consumer, expected: (u64, u64)) -> f64 {
    let (handle, count) = (consumer.handle(), expected.0 + expected.1);
    let finished = |status: &Status| status.counts.applied + status.counts.duplicates;
    let running = tokio::spawn(consumer.run_until(std::future::pending()));
    let at_first = finished(&handle.wait_until(|status| finished(status) > 0).await.unwrap());
    let started = Instant::now();
    let counts = handle.wait_until(|status| finished(status) >= count).await.unwrap().counts;
    let rate = (count - at_first) as f64 / started.elapsed().as_secs_f64();
    handle.shut_down();
    running.await.unwrap().unwrap();
    assert_eq!((counts.applied, counts.duplicates), expected);
    rate
}
