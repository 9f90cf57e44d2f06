//! Puts a scheduler and a plain list of messages through the same seeded events, and compares them.

use std::time::Duration;

use fastrand::Rng;

use super::{Rig, failed, number};
use crate::base::Outcome::{self, *};
use crate::base::{Abilities, Capacity, Entered, Failure, Grouping, Isolation, Reason};

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Idle,
    InFlight,
    /// Its dead letter is due, or being stored.
    Parking,
    /// It is being written to the waiting room.
    Moving,
    Settled,
    GivenBack,
}

#[derive(Debug)]
struct Message {
    stream: u64,
    lane: Option<u64>,
    id: Option<u64>,
    state: State,
}

struct Model {
    rig: Rig,
    random: Rng,
    messages: Vec<Message>,
    /// Streams below this are revoked, and the next two are live.
    revoked: u64,
}

impl Message {
    fn is_held(&self) -> bool {
        !matches!(self.state, State::Settled | State::GivenBack)
    }
}

impl Model {
    /// The held messages before this one in its lane.
    fn ahead_of(&self, own: usize) -> impl Iterator<Item = usize> {
        let lane = self.messages[own].lane;
        (0..own).filter(move |&n| {
            lane.is_some() && self.messages[n].lane == lane && self.messages[n].is_held()
        })
    }

    fn disturb(&mut self) {
        let random = &mut self.random;
        match random.u8(..20) {
            0 => {
                self.rig.revoke(self.revoked);
                self.revoked += 1;
            }
            1 => self.rig.scheduler.set_paused(random.bool(), self.rig.now),
            2..=10 => {
                let (stream, lane) =
                    (self.revoked + random.u64(..2), random.u64(..5).checked_sub(1));
                let id = random.u64(..12).checked_sub(1);
                self.rig.next.affinity = random.u64(..4).checked_sub(1);
                self.rig.admit(stream, lane, id);
                self.messages.push(Message { stream, lane, id, state: State::Idle });
            }
            _ => {}
        }
    }

    fn any_outcome(&mut self) -> Outcome {
        let is_shared = self.random.bool();
        let isolation = if is_shared { Isolation::Consumer } else { Isolation::Process };
        let outcomes = [
            Duplicate,
            DroppedInOutage { pause: None },
            failed(1),
            failed(5),
            Escaped(Failure::new(Reason::Failed, "COMMIT")),
            LaneWaits,
            Busy,
            LeaseLost,
            Suspected(isolation),
            DependencyDown {
                is_shared,
                was_sent: self.random.bool(),
                outcome_unknown: false,
                pause: self.random.bool().then_some(Duration::from_secs(3)),
            },
            TransactionLost { is_shared },
            StoreDown,
            Contended,
            GroupFailed,
            FailedInGroup,
            NotRun,
        ];
        let fails = self.random.u8(..4) > 0;
        self.random.choice(outcomes).filter(|_| fails).unwrap_or(Applied)
    }

    /// Answers for one group, one dead letter and one write to the waiting room.
    fn answer(&mut self, is_healed: bool) {
        if let Some(place) = self.random.choice(0..self.rig.groups.len()) {
            let numbers = self.rig.groups[place].iter().map(|job| number(&job.arrival) as usize);
            let mut outcomes = Vec::new();
            for own in Vec::from_iter(numbers) {
                let outcome = if is_healed { Applied } else { self.any_outcome() };
                self.messages[own].state = match &outcome {
                    Applied | Duplicate | DroppedInOutage { .. } => State::Settled,
                    _ if self.messages[own].stream < self.revoked => State::GivenBack,
                    Escaped(_) => State::Parking,
                    Failed(last) if last.attempts == 5 && self.ahead_of(own).count() == 0 => {
                        State::Parking
                    }
                    _ => State::Idle,
                };
                outcomes.push(outcome);
            }
            self.rig.end_group(place, outcomes);
        }
        if let Some(item) = self.rig.parking.first() {
            let is_stored = is_healed || self.random.bool();
            if is_stored {
                self.messages[number(&item.arrival) as usize].state = State::Settled;
            }
            self.rig.parked(is_stored);
        }
        if let Some(party) = self.rig.moving.pop() {
            let stored =
                if is_healed { usize::MAX } else { self.random.usize(..=party.messages.len()) };
            let refusal =
                self.random.choice([Entered::NoLane, Entered::Full, Entered::Failed]).unwrap();
            let mut answers = Vec::new();
            for (place, (ticket, _, arrival)) in party.messages.into_iter().enumerate() {
                self.messages[number(&arrival) as usize].state =
                    if place < stored { State::Settled } else { State::Idle };
                answers.push((ticket, if place < stored { Entered::Stored } else { refusal }));
            }
            self.rig.scheduler.moved(answers, self.rig.now);
        }
    }

    fn compare_after(&mut self, millis: u64) {
        let in_flight_before = self.rig.groups.len();
        let groups = self.rig.after(millis);
        for party in &self.rig.moving {
            let moving =
                Vec::from_iter(party.messages.iter().map(|(.., arrival)| number(arrival) as usize));
            for (place, &own) in moving.iter().enumerate() {
                assert!(
                    self.ahead_of(own).eq(moving[..place].iter().copied()),
                    "{own} moves out of turn"
                );
                assert!(
                    matches!(self.messages[own].state, State::Idle | State::Moving),
                    "{own} moves"
                );
                self.messages[own].state = State::Moving;
            }
        }
        let parking =
            Vec::from_iter(self.rig.parking.iter().map(|item| number(&item.arrival) as usize));
        for (own, message) in self.messages.iter_mut().enumerate() {
            if parking.contains(&own) {
                assert!(
                    message.state == State::Parking || message.id.is_none(),
                    "{own} is parked for no reason"
                );
                message.state = State::Parking;
            } else if message.stream < self.revoked
                && matches!(message.state, State::Idle | State::Parking)
            {
                message.state = State::GivenBack;
            }
        }
        for group in &groups[in_flight_before..] {
            assert!(!self.rig.scheduler.is_paused(), "{group:?} starts in a pause");
            for (place, own) in group.iter().map(|own| *own as usize).enumerate() {
                assert_eq!(self.messages[own].state, State::Idle, "{own} starts");
                assert!(
                    self.ahead_of(own).all(|n| group[..place].contains(&(n as u64))),
                    "{own} overtakes"
                );
                let mut copies = (0..self.messages.len())
                    .filter(|&other| self.messages[other].id == self.messages[own].id);
                let is_active =
                    |n: usize| self.messages[n].state == State::InFlight || parking.contains(&n);
                assert!(!copies.any(is_active), "{own} meets a copy");
                self.messages[own].state = State::InFlight;
            }
        }

        let those =
            |is: fn(&Message) -> bool| (0..).zip(&self.messages).filter(move |(_, one)| is(one));
        self.rig.settled.sort_unstable();
        assert_eq!(
            self.rig.settled,
            Vec::from_iter(those(|one| one.state == State::Settled).map(|(n, _)| n))
        );
        assert_eq!(self.rig.scheduler.held(), those(Message::is_held).count());
        self.rig.stopped.sort_unstable();
        let is_empty = |stream: &u64| those(Message::is_held).all(|(_, one)| one.stream != *stream);
        assert_eq!(self.rig.stopped, Vec::from_iter((0..self.revoked).filter(is_empty)));
    }
}

#[test]
fn whatever_happens_order_holds_only_what_is_durable_is_settled_and_all_drains_at_last() {
    for seed in 0..500 {
        println!("seed {seed}");
        fastrand::seed(seed);
        let mut random = Rng::with_seed(seed);
        let grouping =
            random.choice([Grouping::Task, Grouping::Transaction, Grouping::Batch]).unwrap();
        let (places, max_group_size) = (random.usize(1..5), random.usize(1..6));
        let capacity = Capacity {
            grouping,
            places,
            max_group_size,
            follows_lanes: grouping != Grouping::Task,
            abilities: Abilities { takes_turns: true, has_savepoints: true },
        };
        let rates = [(); 2].map(|()| random.choice([None, None, Some(5.0), Some(200.0)]).unwrap());
        let rig = Rig::new(capacity, |settings| [settings.rate, settings.rate_by_key] = rates);
        let mut model = Model { rig, random, messages: Vec::new(), revoked: 0 };
        for _ in 0..200 {
            model.disturb();
            model.compare_after(0);
            model.answer(false);
            let millis = model.random.choice([0, 0, 100, 5_000]).unwrap();
            model.compare_after(millis);
        }
        model.rig.scheduler.set_paused(false, model.rig.now);
        while model.rig.scheduler.held() > 0 {
            model.compare_after(600_000);
            let Rig { groups, parking, moving, .. } = &model.rig;
            assert!(groups.len() + parking.len() + moving.len() > 0, "what is held is stuck");
            model.answer(true);
        }
    }
}
