//! What is particular to SQS, on ElasticMQ.

use std::collections::BTreeMap;

use onceward::aws_sdk_sqs::primitives::Blob;
use onceward::aws_sdk_sqs::types::{
    Message as SqsMessage, MessageAttributeValue, QueueAttributeName,
};
use onceward::{HeaderValue, SqsSource};
use onceward_integration::servers::SQS;
use onceward_integration::sqs;
use serde_json::json;

use crate::command::{aimed_at, json, onceward};
use crate::common::*;

#[tokio::test]
async fn a_fifo_groups_order_holds_across_two_consumers_and_a_crash() {
    on_each(&[Broker::SqsFifo], &[Store::Postgres, Store::Redis], async |rig| {
        rig.send_in_order((0..200).map(|number| order(number, number % 8, 1_000)).collect()).await;
        let start = || rig.start(rig.consumer().lanes(Lanes::by(Id::record_key())), succeed);
        let doomed = rig.start(rig.consumer(), async |_| pending().await);
        rig.until_called(1).await;
        let (first, second) = (start(), start());
        drop(doomed);
        eventually("all is deleted", async || rig.feed.backlog().await == 0).await;
        tokio::join!(first.stop(), second.stop());
        rig.assert_each_once(200).await;
    })
    .await;
}

fn size(message: &SqsMessage) -> usize {
    let attributes = message.message_attributes().into_iter().flatten().map(|(name, value)| {
        let binary = value.binary_value().map_or(0, |blob| blob.as_ref().len());
        name.len() + value.data_type().len() + value.string_value().map_or(binary, str::len)
    });
    message.body().unwrap().len() + attributes.sum::<usize>()
}

#[tokio::test]
async fn a_letter_keeps_ten_attributes_and_a_body_at_the_size_limit_and_replays_whole() {
    on_each(&[Broker::Sqs], &[Store::Memory], async |rig| {
        let text = |kind: &str, value: &str| {
            MessageAttributeValue::builder().data_type(kind).string_value(value).build().unwrap()
        };
        let mut attributes = std::collections::HashMap::from_iter(
            (0..8).map(|number| (format!("x{number}"), text("String", "a=€ b"))),
        );
        attributes.insert("y".to_owned(), text("Number", "7"));
        attributes.insert(
            "z".to_owned(),
            MessageAttributeValue::builder()
                .data_type("Binary")
                .binary_value(Blob::new([0, 255]))
                .build()
                .unwrap(),
        );
        let noise =
            String::from_iter((0..8_182).map(|_| uuid::Uuid::new_v4().simple().to_string()));
        let bodies = [("m-0", ""), ("m-1", &noise)].map(|(id, note)| {
            json!({"messageId": id, "orderId": id, "productId": 1, "quantity": 1, "note": note})
                .to_string()
        });
        for body in &bodies {
            let request =
                sqs::client(SQS).send_message().queue_url(rig.feed.queue_url()).message_body(body);
            request.set_message_attributes(Some(attributes.clone())).send().await.unwrap();
        }
        rig.start(rig.consumer(), async |_| Err(HandlerError::permanent("no"))).finish(2).await;

        // ElasticMQ leaves attributes out of a message's size, where Amazon counts them.
        let (mut sizes, letters) = (BTreeMap::new(), sqs::url(&format!("{}-dlq", rig.feed.name)));
        while sizes.len() < 2 {
            let request = sqs::client(SQS).receive_message().queue_url(&letters);
            let request = request.message_attribute_names("All").max_number_of_messages(2);
            let came = request.visibility_timeout(0).wait_time_seconds(20).send().await.unwrap();
            assert!(!came.messages().is_empty());
            sizes.extend(came.messages().iter().map(|one| (one.message_id.clone(), size(one))));
        }
        assert!(sizes.values().all(|size| *size <= 256 << 10), "{sizes:?}");

        for letter in rig.feed.dead_letters(2).await {
            assert!(bodies.iter().any(|body| letter.body.as_deref() == Some(body.as_bytes())));
            assert!(
                (0..8).all(|number| letter.header_text(&format!("x{number}")) == Some("a=€ b"))
            );
            assert_eq!(
                ["y", "z"].map(|name| letter.header(name).and_then(HeaderValue::to_bytes).unwrap()),
                [&b"7"[..], b"\0\xff"]
            );
            assert_eq!(letter.header_text("onceward-reason"), Some("rejected"));
        }
        assert_eq!(json(&format!("dlq replay {}", aimed_at(&rig.feed)), 0).await["replayed"], 2);
        assert_eq!(rig.start(rig.consumer(), succeed).finish(2).await.counts.applied, 2);
    })
    .await;
}

#[tokio::test]
async fn a_message_in_the_envelope_of_sns_is_read_as_a_raw_one_with_the_id_that_sns_gave_it() {
    on_each(&[Broker::Sqs], &[Store::Memory], async |rig| {
        let wrapped = json!({
            "Type": "Notification", "MessageId": "by-sns", "TopicArn": "arn:aws:sns:eu-west-1:0:orders",
            "Message": str::from_utf8(orders([0])[0].body.as_ref().unwrap()).unwrap(), "Signature": "",
            "MessageAttributes": {"tenant": {"Type": "Binary", "Value": "YQ=="}},
        });
        for _ in 0..2 {
            let request = sqs::client(SQS).send_message().queue_url(rig.feed.queue_url());
            request.message_body(format!("{wrapped:#}")).send().await.unwrap();
        }
        let consumer = rig.consumer().id(Id::message_id()).lanes(Lanes::by(Id::header("tenant")));
        let counts = rig.start(consumer, succeed).finish(2).await.counts;
        assert_eq!((counts.applied, counts.duplicates, &*rig.calls()[0].id), (1, 1, "by-sns"));
    })
    .await;
}

#[tokio::test]
async fn a_redrive_policy_is_reported_on_the_source_and_refused_on_the_dead_letters() {
    let _servers = servers::shared().await;
    let (feed, theirs) = (Feed::new(Broker::Sqs, 1).await, fresh_name());
    let doctor = format!("doctor {}", aimed_at(&feed));
    feed.subscribe().await.close().await;
    assert_eq!(json(&doctor, 0).await["checks"][0]["result"], "ok");
    let unnamed = json(&format!("doctor --sqs {}", feed.queue_url()), 0).await;
    assert_eq!(unnamed["checks"][0]["result"], "not checked");

    sqs::create_queue(&theirs).await;
    let policy = json!({"deadLetterTargetArn": format!("arn:aws:sqs:elasticmq:000000000000:{theirs}"), "maxReceiveCount": 3});
    let redrive = async |url: String| {
        let request = sqs::client(SQS).set_queue_attributes().queue_url(url);
        request
            .attributes(QueueAttributeName::RedrivePolicy, policy.to_string())
            .send()
            .await
            .unwrap();
    };
    redrive(feed.queue_url()).await;
    let said = onceward(&doctor).await;
    assert!(said.code == 1 && said.output.contains("after 3 receives"), "{}", said.output);
    feed.subscribe().await.close().await;

    redrive(sqs::url(&format!("{}-dlq", feed.name))).await;
    assert!(
        feed.source()
            .subscribe(&feed.name)
            .await
            .err()
            .unwrap()
            .to_string()
            .contains("remove the policy")
    );
    let missing = SqsSource::new(sqs::url("no-such-queue")).client(sqs::client(SQS));
    assert!(missing.verify("billing").await.unwrap_err().to_string().contains("no-such-queue"));
}
