//! Steps a poller by hand, on librdkafka's mock broker. A seek behind its back makes the client repeat records.

use onceward_core::source::{Delivery, Room};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};

use super::*;

const TOPIC: &str = "in";
const LIMIT: Duration = Duration::from_secs(60);

struct Rig {
    poller: Poller,
    producer: BaseProducer,
    cluster: MockCluster<'static, DefaultProducerContext>,
}

impl Rig {
    /// It has delivered the offsets 0 to 9, of which 0 to 3 have finished.
    fn new(is_transactional: bool) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        ["in", "replay"].into_iter().for_each(|name| cluster.create_topic(name, 1, 1).unwrap());
        let servers = cluster.bootstrap_servers();
        let settings = MemberSettings {
            options: Options::new(servers.clone()),
            group: "test".to_owned(),
            topics: vec![TOPIC.to_owned()],
            replay_topic: "replay".to_owned(),
            dead_letter_topic: "dlq".to_owned(),
            skip_tombstones: false,
            handover_timeout: Duration::ZERO,
            is_transactional,
        };
        let rig = Self {
            poller: Poller::join(settings, Arc::default()).unwrap(),
            producer: rdkafka::ClientConfig::new()
                .set("bootstrap.servers", servers)
                .create()
                .unwrap(),
            cluster,
        };
        rig.send(10);
        let stream = rig.deliveries_up_to(9)[0].receipt.stream;
        let mut assignment = rig.poller.shared.lock();
        let offsets = &mut assignment.partitions.get_mut(&stream).unwrap().offsets;
        (0..4).for_each(|offset| offsets.finished(offset));
        drop(assignment);
        rig
    }

    fn send(&self, count: usize) {
        for _ in 0..count {
            self.producer.send(BaseRecord::<(), _>::to(TOPIC).payload("x")).unwrap();
        }
        self.producer.flush(LIMIT).unwrap();
    }

    fn deliveries_up_to(&self, last: i64) -> Vec<Delivery> {
        let mut all = Vec::<Delivery>::new();
        while all.last().and_then(|delivery| delivery.origin.offset) != Some(last) {
            let deadline = Instant::now() + LIMIT;
            let message = loop {
                assert!(Instant::now() < deadline, "no record came");
                if let Some(message) = self.poller.consumer.poll(TICK) {
                    break message.unwrap();
                }
            };
            self.poller.enqueue(&message).unwrap();
            let mut assignment = self.poller.shared.lock();
            while let Some(event) = assignment.next_event(Room::new(1, usize::MAX)) {
                if let Event::Deliveries(deliveries) = event.unwrap() {
                    all.extend(deliveries);
                }
            }
        }
        all
    }

    /// Adds offset 10. Returns the offsets that are then delivered, and the one that a commit would name.
    fn after_going_back_to(&self, offset: i64) -> (Vec<i64>, Option<i64>) {
        self.poller.consumer.seek(TOPIC, 0, Offset::Offset(offset), LIMIT).unwrap();
        self.send(1);
        let deliveries = self.deliveries_up_to(10);
        let assignment = self.poller.shared.lock();
        (
            deliveries.iter().flat_map(|delivery| delivery.origin.offset).collect(),
            assignment.partitions[&deliveries[0].receipt.stream].offsets.resume_at(),
        )
    }
}

#[test]
fn a_record_that_the_client_hands_out_twice_in_a_row_is_delivered_once_and_ends_no_stream() {
    assert_eq!(Rig::new(false).after_going_back_to(9), (vec![10], Some(4)));
}

#[test]
fn a_rewind_delivers_again_what_is_unfinished_below_it() {
    assert_eq!(Rig::new(false).after_going_back_to(7), (Vec::from_iter(4..=10), Some(4)));
}

#[test]
fn a_rewind_below_all_that_is_unfinished_delivers_again_from_there() {
    assert_eq!(Rig::new(false).after_going_back_to(2), (Vec::from_iter(2..=10), Some(2)));
}

#[test]
fn a_rewind_under_a_transaction_delivers_again_what_has_finished_but_not_committed() {
    assert_eq!(Rig::new(true).after_going_back_to(7), (Vec::from_iter(0..=10), Some(0)));
}

#[test]
fn what_the_client_passes_over_on_its_way_to_a_new_leaders_first_record_is_fetched_again() {
    let rig = Rig::new(false);
    rig.send(5);
    rig.cluster.partition_leader(TOPIC, 0, Some(1)).unwrap();
    rig.send(1);
    rig.poller.consumer.seek(TOPIC, 0, Offset::Offset(15), LIMIT).unwrap();
    let offsets = rig.deliveries_up_to(15).into_iter().flat_map(|delivery| delivery.origin.offset);
    assert_eq!(Vec::from_iter(offsets), Vec::from_iter(10..=15));
}
