//! Steps a relay by hand, on SQLite. A message is known by its body, whose first letter is its record key.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use metrics_exporter_prometheus::PrometheusBuilder;
use onceward_core::{Envelope, Error, Header, HeaderValue, MessageIds, Outgoing, Publisher};
use sqlx::{Sqlite, SqlitePool};
use tempfile::TempDir;
use tokio::time::Instant;

use super::Outbox;
use super::relay::{Relay, Step};

#[derive(Default)]
struct Broker {
    calls: Mutex<Vec<Vec<Outgoing>>>,
    /// It refuses the messages whose bodies have one of these letters.
    refused: Mutex<&'static str>,
    fails_whole_calls: bool,
    gives_no_results: bool,
    latency: Duration,
}

#[async_trait]
impl Publisher for Broker {
    async fn publish(&self, messages: &[Outgoing]) -> Vec<Result<(), Error>> {
        skip_ahead(self.latency).await;
        self.calls.lock().unwrap().push(messages.to_vec());
        let refused = *self.refused.lock().unwrap();
        let is_refused =
            |message: &Outgoing| body(message).contains(|letter| refused.contains(letter));
        let fails_all = self.fails_whole_calls && messages.iter().any(is_refused);
        let result = |message| match fails_all || is_refused(message) {
            true => Err(Error::backend("publishing", "refused")),
            false => Ok(()),
        };
        messages.iter().map(result).filter(|_| !self.gives_no_results).collect()
    }
}

impl Broker {
    fn refusing(letters: &'static str) -> Self {
        Self { refused: Mutex::new(letters), ..Self::default() }
    }

    /// Those since the last look, such as `a1 b1 | a2`.
    fn calls(&self) -> String {
        let calls = std::mem::take(&mut *self.calls.lock().unwrap());
        Vec::from_iter(calls.iter().map(|call| Vec::from_iter(call.iter().map(body)).join(" ")))
            .join(" | ")
    }
}

fn body(message: &Outgoing) -> &str {
    str::from_utf8(message.envelope.body.as_deref().unwrap()).unwrap()
}

/// The clock cannot stay paused, since it would run on while SQLite's thread works.
async fn skip_ahead(span: Duration) {
    tokio::time::pause();
    tokio::time::advance(span).await;
    tokio::time::resume();
}

struct Rig {
    outbox: Outbox<Sqlite>,
    pool: SqlitePool,
    _folder: TempDir,
}

impl Rig {
    async fn with(bodies: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let options = sqlx::sqlite::SqliteConnectOptions::new()
            .filename(folder.path().join("test.db"))
            .create_if_missing(true)
            .synchronous(sqlx::sqlite::SqliteSynchronous::Off);
        let pool = SqlitePool::connect_with(options).await.unwrap();
        let rig = Self {
            outbox: Outbox::open(pool.clone(), "default").await.unwrap(),
            pool,
            _folder: folder,
        };
        rig.add("out", bodies).await;
        rig
    }

    async fn enqueue(&self, message: Outgoing) -> sqlx::Result<onceward_core::Bytes> {
        let mut tx = self.pool.begin().await?;
        let id = self.outbox.enqueue(&mut tx, message).await?;
        tx.commit().await.map(|()| id)
    }

    async fn add(&self, destination: &str, bodies: &str) {
        for body in bodies.split_whitespace() {
            let envelope = Envelope::new(body.to_owned()).with_record_key(body[..1].to_owned());
            self.enqueue(Outgoing::new(destination, envelope)).await.unwrap();
        }
    }

    async fn execute(&self, statement: &'static str) {
        sqlx::query(statement).execute(&self.pool).await.unwrap();
    }

    async fn backlog(&self) -> u64 {
        self.outbox.backlog().await.unwrap()
    }

    async fn refusals(&self) -> Vec<super::Refusal> {
        self.outbox.store.refusals().await.unwrap()
    }

    /// Ends the waits, and lets a relay notice.
    async fn retry(&self) {
        self.outbox.store.retry_refused(&self.refusals().await).await.unwrap();
        skip_ahead(Duration::from_secs(1)).await;
    }

    /// Makes the waits outlast the test, however slowly it runs, and lets a relay notice.
    async fn prolong_waits(&self) {
        self.execute(
            "UPDATE onceward_claims SET record = json_set(record, '$.retry_at', (record->>'failed_at') + 59000)
             WHERE dedup_key LIKE 'onceward:refused:%'",
        )
        .await;
        skip_ahead(Duration::from_secs(1)).await;
    }
}

/// Takes steps until nothing can be sent.
async fn drain(relay: &mut Relay<'_, Sqlite>) {
    while relay.step().await.unwrap() == Step::Worked {}
}

#[tokio::test]
async fn a_keys_next_message_leaves_once_the_one_before_is_confirmed() {
    let (rig, broker) = (Rig::with("a1 a2 b1 a3 b2").await, Broker::default());
    rig.add("other", "a9").await;
    assert_eq!(rig.backlog().await, 6);
    let mut relay = Relay::new(&rig.outbox, &broker);
    assert_eq!(relay.step().await.unwrap(), Step::Worked);
    drain(&mut relay).await;
    assert_eq!((broker.calls().as_str(), rig.backlog().await), ("a1 b1 a9 | a2 b2 | a3", 0));
}

#[tokio::test]
async fn a_refused_message_stays_and_holds_up_only_its_key_until_it_gets_through() {
    let (rig, broker) = (Rig::with("a! a2 b1 b2").await, Broker::refusing("!"));
    let mut relay = Relay::new(&rig.outbox, &broker);
    relay.step().await.unwrap();
    rig.prolong_waits().await;
    drain(&mut relay).await;
    assert_eq!((broker.calls().as_str(), rig.backlog().await), ("a! b1 | b2", 2));
    let [refusal] = &rig.refusals().await[..] else { panic!("one is refused") };
    assert_eq!((refusal.position, refusal.attempts, refusal.destination.as_str()), (1, 1, "out"));
    assert!(refusal.error.ends_with("refused") && !refusal.message_id.is_empty(), "{refusal:?}");

    *broker.refused.lock().unwrap() = "";
    rig.retry().await;
    drain(&mut relay).await;
    assert_eq!(
        (broker.calls().as_str(), rig.backlog().await, rig.refusals().await.len()),
        ("a! | a2", 0, 0)
    );
}

#[tokio::test]
async fn a_skipped_message_is_never_sent_and_frees_its_key() {
    let (rig, broker) = (Rig::with("a! a2 b!").await, Broker::refusing("!"));
    let mut relay = Relay::new(&rig.outbox, &broker);
    relay.step().await.unwrap();
    rig.outbox.store.skip_refused(&rig.refusals().await[..1]).await.unwrap();
    rig.prolong_waits().await;
    drain(&mut relay).await;
    assert_eq!(
        (broker.calls().as_str(), rig.backlog().await, rig.refusals().await.len()),
        ("a! b! | a2", 1, 1)
    );
}

#[tokio::test]
async fn a_message_without_a_result_stays() {
    let (rig, broker) =
        (Rig::with("a1").await, Broker { gives_no_results: true, ..Broker::default() });
    Relay::new(&rig.outbox, &broker).step().await.unwrap();
    assert_eq!(rig.backlog().await, 1);
}

#[tokio::test]
async fn a_call_that_fails_whole_is_halved_until_the_cause_is_alone_and_new_rows_go_first() {
    let rig = Rig::with("a b c! d e f g h").await;
    let broker = Broker { fails_whole_calls: true, ..Broker::refusing("!") };
    let mut relay = Relay::new(&rig.outbox, &broker);
    for (expected, new) in [
        ("a b c! d e f g h", "x"),
        ("x | a b c! d | e f g h", ""),
        ("a b | c! d", ""),
        ("c! | d", ""),
    ] {
        relay.step().await.unwrap();
        assert_eq!(broker.calls(), expected);
        rig.add("out", new).await;
        rig.retry().await;
    }
    assert_eq!(rig.backlog().await, 1);
}

#[tokio::test]
async fn a_slow_broker_ends_a_step_in_time_for_the_lease_and_still_gets_old_and_new_rows() {
    let rig = Rig::with("a! b! c1 c2").await;
    let broker = Broker { latency: Duration::from_millis(1_300), ..Broker::refusing("!") };
    let mut relay = Relay::new(&rig.outbox, &broker);
    for expected in ["a! b! c1", "c2 | a!"] {
        relay.step().await.unwrap();
        assert_eq!(broker.calls(), expected);
        rig.retry().await;
    }
}

#[tokio::test]
async fn a_destination_that_takes_nothing_rests_so_that_it_cannot_fill_every_read() {
    for (first, rests) in [("a! b!", true), ("a! b! c", false), ("a!", false)] {
        let (rig, broker) = (Rig::with(first).await, Broker::refusing("!"));
        let mut relay = Relay::new(&rig.outbox, &broker);
        let before = Instant::now();
        relay.step().await.unwrap();
        let rests_until = relay.resting_destinations.get("out");
        assert_eq!(rests_until.map(|until| *until > before), rests.then_some(true), "{first}");
        rig.add("out", "x").await;
        rig.prolong_waits().await;
        drain(&mut relay).await;
        assert_eq!(broker.calls(), format!("{first} | x"));
    }
}

#[tokio::test]
async fn a_destination_that_rests_gets_nothing_meanwhile_and_holds_up_no_other() {
    let (rig, broker, rest) = (Rig::with("a").await, Broker::default(), Duration::from_hours(1));
    rig.add("other", "b").await;
    let mut relay = Relay::new(&rig.outbox, &broker);
    relay.resting_destinations.insert("out".to_owned(), Instant::now() + rest);
    for expected in ["b", "a"] {
        drain(&mut relay).await;
        assert_eq!(broker.calls(), expected);
        skip_ahead(rest).await;
    }
}

#[tokio::test]
async fn refused_messages_are_counted_in_a_metric_and_their_records_expire() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let (rig, broker) = (Rig::with("a! b! c").await, Broker::refusing("!"));
    let mut relay = Relay::new(&rig.outbox, &broker);
    relay.step().await.unwrap();
    rig.prolong_waits().await;
    drain(&mut relay).await;
    let shown = recorder.handle().render();
    assert!(shown.contains("onceward_outbox_refused_messages{outbox=\"default\"} 2\n"), "{shown}");

    let minutes_kept = "SELECT (expires_at - (record->>'failed_at')) / 60000 FROM onceward_claims
                        WHERE dedup_key LIKE 'onceward:refused:%'";
    let minutes: Vec<i64> = sqlx::query_scalar(minutes_kept).fetch_all(&rig.pool).await.unwrap();
    assert_eq!(minutes, [10, 10]);
}

#[tokio::test]
async fn tries_slow_down_to_one_a_minute_but_only_while_other_messages_get_through() {
    for (other, expected) in [("b", [1, 2, 4, 8, 16, 32, 60]), ("", [1, 2, 4, 4, 4, 4, 4])] {
        let (rig, broker) = (Rig::with("a!").await, Broker::refusing("!"));
        let mut relay = Relay::new(&rig.outbox, &broker);
        for seconds in expected {
            rig.add("out", other).await;
            relay.step().await.unwrap();
            let refusal = rig.refusals().await.remove(0);
            assert_eq!(refusal.retry_at - refusal.failed_at, seconds * 1_000);
            let waits_at = [refusal.retry_at - 60_001, refusal.failed_at, refusal.retry_at];
            assert_eq!(waits_at.map(|now| refusal.is_waiting(now)), [false, true, false]);
            rig.retry().await;
        }
    }
}

#[tokio::test]
async fn one_relay_works_until_it_ends_or_finds_that_another_has_its_lease() {
    let (rig, broker) = (Rig::with("").await, Broker::default());
    let [mut first, mut second] = [(); 2].map(|()| Relay::new(&rig.outbox, &broker));
    assert_eq!(
        [first.step().await.unwrap(), second.step().await.unwrap()],
        [Step::Idle, Step::Standby]
    );
    rig.execute("DELETE FROM onceward_claims").await;
    skip_ahead(Duration::from_millis(2_501)).await;
    assert_eq!(
        [second.step().await.unwrap(), first.step().await.unwrap()],
        [Step::Idle, Step::Standby]
    );
    second.run_until(async {}).await;
    assert_eq!(first.step().await.unwrap(), Step::Idle);
}

#[tokio::test]
async fn an_idle_relay_polls_ever_more_seldom_until_a_message_is_enqueued() {
    let (rig, broker) = (Rig::with("").await, Broker::default());
    let (relay, mut poll) = (Relay::new(&rig.outbox, &broker), Duration::from_millis(16));
    for (enqueued, millis) in [("", 32), ("", 64), ("", 100), ("", 100), ("a", 1), ("", 2)] {
        rig.add("out", enqueued).await;
        poll = relay.idle(poll).await;
        assert_eq!(poll.as_millis(), millis);
    }
}

#[tokio::test]
async fn a_running_relay_sends_every_byte_as_it_was_enqueued_and_under_its_id() {
    let (rig, broker) = (Rig::with("").await, Arc::new(Broker::default()));
    let mut envelope = Envelope::new("body")
        .with_record_key(&b"\0\xff"[..])
        .with_header("100%", &b"\n\xff%41"[..]);
    envelope.headers.extend([
        Header::new("n", HeaderValue::Integer(-7)),
        Header::new("none", HeaderValue::Null),
    ]);
    let id = rig.enqueue(Outgoing::new("out", envelope.clone())).await.unwrap();
    let is_sent = async {
        while rig.backlog().await > 0 {
            tokio::task::yield_now().await;
        }
    };
    rig.outbox.clone().relay(broker.clone(), is_sent).await.unwrap();
    assert_eq!(broker.calls.lock().unwrap()[0][0].envelope, envelope.with_message_id(id));
}

#[tokio::test]
async fn a_message_without_an_id_gets_one_of_the_kind_that_was_chosen() {
    let mut rig = Rig::with("").await;
    rig.outbox = rig.outbox.message_ids(MessageIds::snowflake(7).unwrap());
    let id = rig.enqueue(Outgoing::new("out", Envelope::new("body"))).await.unwrap();
    let id: u64 = str::from_utf8(&id).unwrap().parse().unwrap();
    assert_eq!((id >> 12) % 1_024, 7, "the machine");
}

#[tokio::test]
async fn a_message_is_refused_outside_a_transaction_or_without_a_usable_destination() {
    let rig = Rig::with("").await;
    let message = |destination: &str| Outgoing::new(destination, Envelope::new("body"));
    let outside = rig.outbox.enqueue(&mut rig.pool.acquire().await.unwrap(), message("out")).await;
    assert!(outside.unwrap_err().to_string().contains("inside a transaction"));
    for destination in ["", "a\nb", &"a".repeat(256)] {
        assert!(
            rig.enqueue(message(destination))
                .await
                .unwrap_err()
                .to_string()
                .contains("destination")
        );
    }
    assert!(Outbox::open(rig.pool.clone(), "").await.is_err());
    assert_eq!(rig.backlog().await, 0);
}

#[tokio::test]
async fn plain_rows_are_sent_in_order_and_only_by_a_relay_that_deleted_all_that_it_read() {
    let (rig, broker) = (Rig::with("").await, Broker::default());
    let outbox = rig.outbox.clone().with_plain_rows().await.unwrap();
    rig.execute(
        r#"INSERT INTO onceward_outgoing (destination, message_id, message_key, headers, body)
           VALUES ('out', 'm-1', 'a', '{"text": "x", "number": 7, "none": null}', 'a1'), ('out', NULL, 'a', NULL, 'a2')"#,
    )
    .await;
    // As if another relay had taken that row meanwhile.
    rig.execute("CREATE TRIGGER gone BEFORE DELETE ON onceward_outgoing WHEN old.position = 1 BEGIN SELECT RAISE(IGNORE); END")
        .await;
    let mut relay = Relay::new(&outbox, &broker);
    assert_eq!((relay.step().await.unwrap(), broker.calls().as_str()), (Step::Worked, ""));
    rig.execute("DROP TRIGGER gone").await;
    drain(&mut relay).await;

    let sent = broker.calls.lock().unwrap().concat();
    let first = Envelope::new("a1").with_message_id("m-1").with_record_key("a");
    assert_eq!(sent[0].envelope, first.with_header("number", "7").with_header("text", "x"));
    assert!(sent[1].envelope.message_id.as_ref().is_some_and(|id| !id.is_empty()));
    assert_eq!(broker.calls(), "a1 | a2");
}

#[tokio::test]
async fn a_damaged_row_is_refused_and_the_rows_beside_it_keep_their_own_results() {
    let (rig, broker) = (Rig::with("a b! c").await, Broker::refusing("!"));
    rig.execute("UPDATE onceward_outbox SET headers = '{' WHERE position = 1").await;
    Relay::new(&rig.outbox, &broker).step().await.unwrap();
    let refused = Vec::from_iter(rig.refusals().await.iter().map(|refusal| refusal.position));
    assert_eq!((broker.calls().as_str(), refused, rig.backlog().await), ("b! c", vec![1, 2], 2));
}
