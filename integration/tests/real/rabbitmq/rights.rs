//! Users who may do no more than they must.

use lapin::types::FieldTable;

use super::tampering::{arguments, tampering};
use super::vhost::{Vhost, accepting, as_first_released, rejecting};
use crate::command::{json, onceward};
use crate::common::*;

/// As the manual has them.
const LEAST: [&str; 3] =
    [r"^billing\.(dlq|replayed)", r"^amq\.default$", r"^(orders$|billing\.(dlq|replayed))"];

#[tokio::test]
async fn doctor_names_each_missing_right_and_those_of_the_manual_are_enough() {
    let _servers = servers::shared().await;
    let host = Vhost::shared().await;
    host.declare("orders", FieldTable::default()).await;
    host.send(orders(0..2)).await;
    let url = host.user(["", "", ""]).await;
    let doctor = format!("doctor --amqp {url} --name billing --queue orders");
    let said = onceward(&doctor).await;
    assert_eq!(said.code, 1, "{}", said.output);
    for right in [
        r#"read "orders""#,
        r#"write "amq.default""#,
        r#"configure "billing.dlq""#,
        r#"read "billing.dlq""#,
        r#"configure "billing.dlq.reader""#,
        r#"configure "billing.replayed""#,
        r#"read "billing.replayed""#,
    ] {
        assert!(said.output.contains(right), "{right}: {}", said.output);
    }

    host.user(LEAST).await;
    json(&doctor, 0).await;
    assert_eq!(
        (host.look_up("orders").await, host.look_up("billing.dlq").await),
        (Some((2, 0)), None)
    );
    rejecting(&url).finish(2).await;
    let replay = format!("dlq replay --amqp {url} --name billing");
    assert_eq!(json(&replay, 0).await["replayed"], 2);
    assert_eq!(json(&replay, 0).await["skipped"], 2);
}

#[tokio::test]
async fn a_user_who_may_not_write_reads_letters_only_on_their_word_that_there_is_no_limit() {
    let _servers = servers::shared().await;
    let host = Vhost::shared().await;
    host.park(1_100).await;
    let letters = host.letters().await;
    let list =
        format!("dlq list --name billing --amqp {}", host.user([LEAST[0], "", LEAST[2]]).await);
    assert!(json(&list, 2).await["error"].as_str().unwrap().contains("amq.default"));
    let on_their_word = format!("{list} --no-delivery-limit");
    if servers::are_oldest() {
        assert!(
            json(&on_their_word, 2).await["error"].as_str().unwrap().contains("from RabbitMQ 4")
        );
    } else {
        assert_eq!(json(&on_their_word, 0).await["waiting"], 1_100);
    }
    assert!(host.letters().await == letters);
}

#[tokio::test]
async fn a_dead_letter_that_reaches_no_queue_leaves_its_message_unacked() {
    let _servers = servers::shared().await;
    let host = Vhost::shared().await;
    host.declare("orders", FieldTable::default()).await;
    host.declare("billing.dlq", as_first_released()).await;
    let running = rejecting(&host.user(["", LEAST[1], LEAST[2]]).await);
    running.until(|status| status.is_running).await;
    host.delete("billing.dlq").await;
    host.send(orders([0])).await;
    running.until(|status| status.problems.contains(&Problem::DeadLettersDown)).await;
    assert_eq!(running.stop().await.counts.parked, 0);
    rejecting(&host.url).finish(1).await;
    assert_eq!(host.letters().await, ["m-0"]);
}

#[tokio::test]
async fn a_consumer_that_may_not_look_queues_up_still_runs() {
    let _servers = servers::shared().await;
    let host = Vhost::shared().await;
    host.declare("orders", FieldTable::default()).await;
    host.declare("billing.dlq", as_first_released()).await;
    host.send(orders(0..3)).await;
    // Without its passive bit a look-up needs the right to configure, as on stricter servers.
    let needs_rights = |frame: &mut [u8]| {
        if let Some(declare) = arguments(frame, 50, 10) {
            declare[3 + usize::from(declare[2])] &= !1;
        }
    };
    let strict = tampering(&host, needs_rights, |_| {}).await;
    let url = strict.reroute(&host.user(["", LEAST[1], "^orders$"]).await);
    assert_eq!(accepting(&url).finish(3).await.counts.applied, 3);
    assert_eq!(host.look_up("orders").await, Some((0, 0)));
}
