//! Watching and steering a running consumer.

use std::future::pending;

use onceward_core::memory::MemoryStore;
use onceward_core::{Consumer, Error, Handle, Id, Message, Problem, Wait};
use serde_json::json;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::simulation::broker::Broker;
use crate::support::*;

fn consume(broker: &Broker) -> (Handle, JoinHandle<Result<(), Error>>) {
    let consumer = Consumer::builder("test").source(broker.clone()).id(Id::json("/id"));
    let consumer =
        consumer.leased(MemoryStore::new(), |task: Message<Task>| Shared::default().handle(task));
    (consumer.handle(), tokio::spawn(consumer.run_until(pending())))
}

#[tokio::test(start_paused = true)]
async fn a_pause_lets_running_work_finish_starts_nothing_and_is_healthy() {
    let broker = Broker::new(1);
    let (handle, running) = consume(&broker);
    broker.append(0, task("running", json!({"millis": 5_000})));
    handle.wait_until(|status| status.in_flight == 1).await;
    handle.pause();
    handle.wait_until(|status| status.is_paused).await;
    broker.append(0, plain("waiting"));
    sleep(600 * SECOND).await;
    let status = handle.status();
    assert!(status.is_healthy() && status.counts.applied == 1, "{status:?}");
    assert_eq!(status.oldest[0].waits_for, Wait::Resume);

    handle.resume();
    handle.wait_until(|status| status.counts.applied == 2).await;
    handle.shut_down();
    running.await.unwrap().unwrap();
    assert!(!handle.status().is_running);
}

#[tokio::test(start_paused = true)]
async fn the_status_says_what_each_partition_waits_for_and_no_progress_is_unhealthy() {
    let broker = Broker::new(3);
    broker.append(0, task("slow", json!({"act": "hang"})));
    broker.append(1, task("early", json!({"act": "later"})));
    let (handle, _running) = consume(&broker);
    sleep(10 * SECOND).await;
    let status = handle.status();
    let waits = status
        .oldest
        .iter()
        .map(|oldest| (oldest.key.as_ref().unwrap().as_str(), oldest.waits_for, oldest.attempts));
    assert_eq!(
        Vec::from_iter(waits),
        [("test::slow", Wait::Handler, 0), ("test::early", Wait::Retry, 1)]
    );
    assert!(status.is_healthy() && status.oldest[0].age >= 9 * SECOND);

    sleep(25 * SECOND).await;
    assert_eq!(handle.status().problems, [Problem::Stalled]);
    broker.append(2, plain("fine"));
    sleep(SECOND).await;
    assert!(handle.status().is_healthy());
}
