//! Steps a scheduler by hand. Messages are known by their numbers, from 0 in the order of arrival.

mod breakers;
mod buffers;
mod examples;
mod groups;
mod model;
mod moving;
mod outcomes;
mod parking;
mod poison;
mod rates;
mod status;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Action, Scheduler, StreamId, ToMove, ToPark};
use crate::base::{
    Abilities, Arrival, Capacity, Delivery, Entered, Envelope, Failure, Grouping, Identity, Job,
    Key, Origin, Outcome, Problem, Reason, Receipt, Redelivery, Report, Settings, Step, Wait,
    Waited,
};

const NOTHING: [[u64; 0]; 0] = [];
const DOWN: Outcome = Outcome::DependencyDown {
    is_shared: false,
    was_sent: true,
    outcome_unknown: false,
    pause: None,
};

struct Rig {
    scheduler: Scheduler,
    now: Instant,
    sent: u64,
    next: Template,
    groups: Vec<Vec<Job>>,
    parking: Vec<ToPark>,
    moving: Vec<ToMove>,
    postponed: Vec<u64>,
    kept_parked: Vec<u64>,
    settled: Vec<u64>,
    latencies: Vec<Duration>,
    pauses: Vec<(u64, bool)>,
    stopped: Vec<u64>,
    suggestions: usize,
}

/// What the messages that are admitted next are like.
struct Template {
    bytes: usize,
    affinity: Option<u64>,
    redelivery: Redelivery,
    retention: Duration,
    is_old: bool,
    /// Set if they come from the waiting room.
    waited: Option<(Step, Option<Failure>)>,
}

fn number(arrival: &Arrival) -> u64 {
    arrival.delivery.receipt.position
}

fn failure(attempts: u32) -> Failure {
    Failure { attempts, ..Failure::new(Reason::Failed, "no") }
}

fn failed(attempts: u32) -> Outcome {
    Outcome::Failed(failure(attempts))
}

fn capacity(places: usize, max_group_size: usize) -> Capacity {
    Capacity {
        grouping: Grouping::Batch,
        places,
        max_group_size,
        follows_lanes: true,
        abilities: Abilities::default(),
    }
}

fn holding(lanes: &str, places: usize, max_group_size: usize) -> Rig {
    Rig::new(capacity(places, max_group_size), |_| {}).with(lanes)
}

impl Rig {
    fn new(capacity: Capacity, set: impl FnOnce(&mut Settings)) -> Self {
        let (mut settings, now) = (Settings::new("test".to_owned()), Instant::now());
        set(&mut settings);
        let next = Template {
            bytes: 4,
            affinity: None,
            redelivery: Redelivery::No,
            retention: Duration::MAX,
            is_old: false,
            waited: None,
        };
        Self {
            scheduler: Scheduler::new(Arc::new(settings), capacity, None, 0, now),
            now,
            sent: 0,
            next,
            groups: Vec::new(),
            parking: Vec::new(),
            moving: Vec::new(),
            postponed: Vec::new(),
            kept_parked: Vec::new(),
            settled: Vec::new(),
            latencies: Vec::new(),
            pauses: Vec::new(),
            stopped: Vec::new(),
            suggestions: 0,
        }
    }

    /// Admits one message for each letter of `lanes`, in that lane of this stream. Their keys differ.
    fn fill(&mut self, stream: u64, lanes: &str) {
        lanes.bytes().for_each(|lane| self.admit(stream, Some(lane.into()), Some(self.sent)));
    }

    /// Fills stream 0, and starts what can start.
    fn with(mut self, lanes: &str) -> Self {
        self.fill(0, lanes);
        self.after(0);
        self
    }

    /// A message without an id is unreadable. Its stream is also the key of its rate limit.
    fn admit(&mut self, stream: u64, lane: Option<u64>, id: Option<u64>) {
        let Template { bytes, affinity, redelivery, retention, is_old, .. } = self.next;
        let (origin, receipt) =
            (Origin::new("log", "test"), Receipt { stream, position: self.sent });
        let mut delivery =
            Delivery::new(Envelope::new(vec![0; bytes]), origin, redelivery, receipt);
        let identity = |id: u64| Identity {
            id: id.to_string().into(),
            key: Key::new("test", "", id.to_string().as_bytes()),
            fingerprint: None,
            retention,
            round: 0,
            outcome_unknown: false,
            is_old,
            is_too_old: false,
        };
        let identity = id.map(identity).map(Arc::new);
        delivery.waited =
            self.next.waited.clone().zip(identity.clone()).map(|((step, failure), identity)| {
                let is_ordered = lane.is_some();
                Arc::new(Waited {
                    identity,
                    is_ordered,
                    source: 0,
                    native: None,
                    entered_at: 0,
                    step,
                    failure,
                })
            });
        let identity = identity.ok_or(Failure::new(Reason::NoId, "none"));
        let ordering_key = lane.map(|lane| lane.to_string().into());
        let rate_key = self.scheduler.settings.rate_by_key.and(Some(stream));
        let arrival =
            Arrival { lane, affinity, ordering_key, rate_key, ..Arrival::new(delivery, identity) };
        self.scheduler.admit(0, [arrival].into_iter(), self.now);
        self.sent += 1;
    }

    fn revoke(&mut self, stream: u64) {
        self.scheduler.revoke(StreamId { source: 0, stream });
    }

    /// Lets time pass, and takes the actions. Returns all the groups that are then in flight.
    fn after(&mut self, millis: u64) -> Vec<Vec<u64>> {
        self.now += Duration::from_millis(millis);
        self.scheduler.advance(self.now);
        self.scheduler.start(self.now);
        while let Some(action) = self.scheduler.next_action() {
            match action {
                Action::Run(jobs) => self.groups.push(jobs),
                Action::Park(item) => self.parking.push(item),
                Action::Settle { receipt, .. } => self.settled.push(receipt.position),
                Action::Stopped(id) => self.stopped.push(id.stream),
                Action::Move(party) => self.moving.push(party),
                Action::Postpone(arrival, _) => self.postponed.push(number(&arrival)),
                Action::KeepParked(arrival, _) => self.kept_parked.push(number(&arrival)),
                Action::RecordLatency(_, held) => self.latencies.push(held),
                Action::SetPaused(id, is_paused) => self.pauses.push((id.stream, is_paused)),
                Action::SuggestAffinity => self.suggestions += 1,
            }
        }
        let numbers = |jobs: &Vec<Job>| jobs.iter().map(|job| number(&job.arrival)).collect();
        self.groups.iter().map(numbers).collect()
    }

    fn end_group(&mut self, place: usize, outcomes: impl IntoIterator<Item = Outcome>) {
        let tickets = self.groups.remove(place).into_iter().map(|job| job.ticket);
        let report = Report {
            outcomes: tickets.zip(outcomes).collect(),
            time_each: None,
            took: Duration::ZERO,
        };
        self.scheduler.ran(report, self.now);
    }

    /// Ends the oldest group with one outcome for all its jobs.
    fn end(&mut self, outcome: Outcome) -> Vec<Vec<u64>> {
        self.end_group(0, std::iter::repeat(outcome));
        self.after(0)
    }

    /// Answers for the oldest dead letter.
    fn parked(&mut self, is_stored: bool) {
        self.scheduler.parked(self.parking.remove(0).ticket, is_stored, self.now);
    }

    /// Gives one answer for all of the oldest write to the waiting room, and returns who was in it.
    fn moved(&mut self, answer: Entered) -> Vec<u64> {
        let ToMove { messages, .. } = self.moving.remove(0);
        self.scheduler
            .moved(messages.iter().map(|(ticket, ..)| (*ticket, answer)).collect(), self.now);
        self.after(0);
        messages.iter().map(|(.., arrival)| number(arrival)).collect()
    }

    /// Sleeps as the pipeline does, from wake-up to wake-up. Returns how many milliseconds that took.
    fn until(&mut self, is_reached: impl Fn(&Self) -> bool) -> u64 {
        let start = self.now;
        for _ in 0..10_000 {
            if is_reached(self) {
                return (self.now - start).as_millis() as u64;
            }
            self.now = self.scheduler.next_wake(self.now);
            self.after(0);
        }
        panic!("it is not reached after {:?}", self.now - start)
    }

    fn until_it_runs(&mut self) -> u64 {
        self.until(|rig| !rig.groups.is_empty())
    }

    fn problems(&self) -> Vec<Problem> {
        self.scheduler.problems(self.now).collect()
    }

    /// For the oldest message of each stream.
    fn waits(&self) -> Vec<Wait> {
        self.scheduler.oldest(false, self.now).into_iter().map(|oldest| oldest.waits_for).collect()
    }
}
