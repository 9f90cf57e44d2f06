//! Does what the table of outcomes says, column by column.

use tokio::time::Instant;

use super::group_size::Sample;
use super::slot::Phase;
use super::{Action, Scheduler};
use crate::base::{
    Attempt, BUSY_POLL, Company, Counter, DOUBTED_POLL, Next, Outcome, Outcomes, Report, Signal,
    Stay, Ticket,
};

/// At first it is enough that all groups get smaller.
const CONTENTIONS_BEFORE_HALVING: u8 = 2;

impl Scheduler {
    /// Takes the end of a group.
    pub(crate) fn ran(&mut self, report: Report, now: Instant) {
        self.groups_in_flight -= 1;
        self.is_isolating = false;
        let (size, took, time_each) = (report.outcomes.len(), report.took, report.time_each);
        let mut sample = Sample {
            size,
            finished: 0,
            applied: 0,
            took,
            time_each,
            is_contended: false,
            failures: 0,
        };
        for (_, outcome) in &report.outcomes {
            let rule = outcome.rule(&self.settings);
            sample.finished += usize::from(rule.next == Next::Settle);
            sample.applied += usize::from(matches!(outcome, Outcome::Applied));
            sample.is_contended |= rule.company == Company::AllSmaller;
            sample.failures += usize::from(matches!(outcome, Outcome::FailedInGroup));
        }
        self.strategies.ended(sample, self.groups_in_flight, self.queue.has_backlog(), now);
        if self.strategies.has_tried_others() && !std::mem::replace(&mut self.has_advised, true) {
            self.actions.push_back(Action::SuggestAffinity);
        }
        self.concluded(report.outcomes, now);
    }

    /// Takes outcomes, whose group may go on.
    pub(crate) fn concluded(&mut self, outcomes: Outcomes, now: Instant) {
        self.in_flight -= outcomes.len();
        for (ticket, outcome) in &outcomes {
            self.rates.give_back_if_unused(&self.queue[*ticket].arrival);
            self.conclude(*ticket, outcome, outcomes.len(), now);
        }
        self.check();
    }

    pub(super) fn conclude(
        &mut self,
        ticket: Ticket,
        outcome: &Outcome,
        group: usize,
        now: Instant,
    ) {
        self.queue.leave_affinity(ticket);
        let mut rule = outcome.rule(&self.settings);
        if rule.is_for_heads() && !self.queue.leads_its_lane(ticket) {
            if let Next::ParkInTurn(_) = rule.next {
                self.queue[ticket].history.kept_outcome = Some(Box::new(outcome.clone()));
            }
            rule = Outcome::NotRun.rule(&self.settings);
        }

        let history = &mut self.queue[ticket].history;
        if let Attempt::Spent(failure) = rule.attempt {
            history.attempts = failure.attempts;
        }
        history.owner.take_if(|_| !rule.lost_the_store());
        history.waits = if rule.next == Next::Poll { history.waits + 1 } else { 0 };
        history.isolation = None;
        match rule.company {
            Company::Same => {}
            Company::AllSmaller if history.contentions < CONTENTIONS_BEFORE_HALVING => {
                history.contentions += 1;
            }
            Company::AllSmaller | Company::Halved => {
                history.max_group_size = Some(group.div_ceil(2))
            }
            Company::OwnGroup => history.max_group_size = Some(1),
            Company::Isolated(isolation) => history.isolation = Some(isolation),
        }

        let waits = history.waits;
        let is_shared = rule.company != Company::OwnGroup;
        let was_sent = !matches!(outcome, Outcome::DependencyDown { was_sent: false, .. });
        let is_believed = [rule.store, rule.dependency].contains(&Signal::Maybe)
            && self.poison.report(&mut history.suspicion, is_shared, was_sent, now);
        if self.breakers.observe(ticket, &rule, is_believed, now) && !is_believed {
            // That probe proved nothing, so its turn goes to the next that is ready.
            self.queue.send_to_back(ticket);
            // A reporter's probe opens the breaker again, so it follows only a probe that failed.
            // Otherwise each duplicate, stopped lane or busy key in a backlog would cost a wait.
            self.is_reporters_turn &= rule.has_failed();
        }

        match rule.counter {
            Counter::Applied => self.count_applied(ticket, now),
            Counter::Duplicates => {
                self.counts.duplicates += 1;
                self.buffers.stream(self.queue[ticket].stream).duplicates += 1;
            }
            Counter::Dropped => self.counts.dropped += 1,
            Counter::Retried => self.counts.retried += 1,
            Counter::LostLeases => self.counts.lost_leases += 1,
            // Not before its dead letter is stored.
            Counter::Parked | Counter::None => {}
        }

        match rule.next {
            Next::Settle => self.settle(ticket, now),
            Next::Park(failure) | Next::ParkInTurn(failure) => self.park(ticket, failure, now),
            Next::Now => self.requeue(ticket),
            Next::Retry(failure) => {
                let asked = failure.retry_after.map(|delay| delay.min(self.longest_delay));
                let delay = asked.unwrap_or(self.settings.backoff.delay(failure.attempts));
                self.wait_until(ticket, now + delay);
            }
            Next::Later(failure) => {
                let due = now + self.settings.delay_in_room(failure).unwrap_or_default();
                self.wait_in_room(ticket, Stay::Retry(failure.clone(), due), now);
            }
            Next::Follow => self.wait_in_room(ticket, Stay::Follow, now),
            // Its wait is for those before it.
            Next::Soon | Next::Probe if !self.queue.leads_its_lane(ticket) => self.requeue(ticket),
            Next::Soon | Next::Poll => self.wait_until(ticket, now + BUSY_POLL.delay(waits)),
            Next::Probe => self.wait_as_reporter(ticket, is_believed, now),
            Next::Stable => self.wait_until(ticket, self.stable_at.max(now)),
        }
    }

    fn count_applied(&mut self, ticket: Ticket, now: Instant) {
        let slot = &self.queue[ticket];
        self.counts.applied += 1;
        self.buffers.stream(slot.stream).applied += 1;
        self.poison.succeeded(slot.history.suspicion.as_deref(), now);
        let sent = slot.arrival.delivery.envelope.timestamp;
        self.actions.push_back(Action::RecordLatency(sent, now - slot.arrived));
    }

    fn wait_as_reporter(&mut self, ticket: Ticket, is_believed: bool, now: Instant) {
        if !is_believed {
            let reports = &mut self.queue[ticket].history.doubted_reports;
            *reports = reports.saturating_add(1);
            let delay = DOUBTED_POLL.delay(*reports);
            self.wait_until(ticket, now + delay);
        } else if !self.drop_if_revoked(ticket) {
            self.queue[ticket].phase = Phase::Waiting;
            self.reporters.push_back(ticket);
        }
    }
}
