//! Handlers that take many messages at once.

use std::sync::{Arc, Mutex};

use onceward_core::{HandlerError, Id, Lanes, Message};
use onceward_testkit::{Harness, History};
use serde_json::json;

use crate::simulation::database::{Database, Tx};
use crate::support::*;

/// The ids in each call, and whether each came with a warning.
type Calls = Arc<Mutex<Vec<Vec<(String, bool)>>>>;

fn handle(calls: &Calls, batch: &[Message<Task>]) -> Result<(), HandlerError> {
    calls
        .lock()
        .unwrap()
        .push(batch.iter().map(|task| (task.id.clone(), task.outcome_unknown())).collect());
    if batch.iter().any(|task| task.act == "fail") { Err("one is bad".into()) } else { Ok(()) }
}

fn start(guarantee: Guarantee) -> (Harness, Calls, Database) {
    let (calls, database) = (Calls::default(), Database::new(History::new()));
    let seen = calls.clone();
    let harness = Harness::with_store(database.clone(), move |consumer, store| {
        let consumer =
            consumer.id(Id::json("/id")).lanes(Lanes::by(Id::json("/lane"))).max_attempts(2);
        let seen = seen.clone();
        match guarantee {
            Guarantee::Leased => {
                consumer.leased(store, async move |batch: Vec<Message<Task>>| handle(&seen, &batch))
            }
            Guarantee::Transactional => consumer.transactional(
                store,
                async move |batch: Vec<Message<Task>>, tx: &mut Tx| {
                    batch.iter().for_each(|task| tx.write(&task.id));
                    handle(&seen, &batch)
                },
            ),
        }
    });
    (harness, calls, database)
}

fn ids(calls: &Calls) -> Vec<String> {
    calls.lock().unwrap().concat().into_iter().map(|(id, _)| id).collect()
}

#[tokio::test(start_paused = true)]
async fn a_batch_has_only_the_new_messages() {
    for guarantee in BOTH {
        let (harness, calls, _) = start(guarantee);
        harness.deliver_envelope(plain("old"));
        harness.settled().await;
        for id in ["a", "old", "b", "a", "c"] {
            harness.deliver_envelope(plain(id));
        }
        assert_eq!(harness.settled().await.counts.duplicates, 2);
        assert_eq!(ids(&calls), ["old", "a", "b", "c"]);
        assert_eq!(calls.lock().unwrap().len(), 2, "{guarantee:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn batches_keep_a_lane_in_order() {
    for guarantee in BOTH {
        let (harness, calls, _) = start(guarantee);
        (0..1_200).for_each(|id| harness.deliver_envelope(task(id, json!({"lane": "one"}))));
        harness.settled().await;
        assert_eq!(ids(&calls), Vec::from_iter((0..1_200).map(|id| id.to_string())));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_is_halved_until_the_bad_message_stands_alone() {
    for guarantee in BOTH {
        let (harness, calls, database) = start(guarantee);
        for id in 0..64 {
            harness.deliver_envelope(task(id, json!({"act": if id == 37 { "fail" } else { "" }})));
        }
        let counts = harness.settled().await.counts;
        assert_eq!((counts.applied, counts.retried, counts.parked), (63, 1, 1));
        assert_eq!(harness.dead_letters()[0].attempts(), 2);

        let calls = calls.lock().unwrap();
        let with_the_bad_one = calls.iter().filter(|call| call.iter().any(|(id, _)| id == "37"));
        assert_eq!(
            Vec::from_iter(with_the_bad_one.map(Vec::len)),
            [64, 32, 16, 8, 4, 2, 1, 1],
            "{guarantee:?}"
        );
        // Only a rollback can undo the part of a batch that ran.
        let is_leased = guarantee == Guarantee::Leased;
        assert!(calls[1..].concat().iter().all(|(_, is_warned)| *is_warned == is_leased));
        assert_eq!(database.rows().len(), if is_leased { 0 } else { 63 });
    }
}
