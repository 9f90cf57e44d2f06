//! Tells an outage from a poison message that only reports one, such as by killing its own connection.
//!
//! A report is believed until other messages succeed. Even then its message is not at fault yet, since a
//! server that flaps looks the same at first. The difference is that there, those who reported succeed later.

use std::time::Duration;

use tokio::time::Instant;

/// The most successes that it takes to contradict the reports. Fewer suspects need one each.
const ENOUGH_WITNESSES: usize = 20;
/// How long a message must fail by itself before it is at fault.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(20);
/// For this long after an outage has proved real, the next may be real too.
const UNSETTLED: Duration = Duration::from_mins(5);
/// A message that has failed this often while most others succeeded is at fault, outages or not.
const MOST_EXCEPTIONS: u32 = 30;

/// What all messages have said so far.
#[derive(Clone, Copy, Debug, Default)]
struct Evidence {
    successes: u64,
    reports: u64,
    /// When a message last succeeded that had reported an outage by itself.
    recovered_at: Option<Instant>,
}

/// The case against one message.
#[derive(Debug)]
pub(super) struct Suspicion {
    /// At its first report since the last recovery.
    first: Evidence,
    latest: Evidence,
    /// Its first report since the last recovery that no neighbour can have caused.
    alone_since: Option<Instant>,
    has_reported_alone: bool,
    exceptions: u32,
    reported_at: Instant,
    has_been_sent: bool,
    /// What happened while it could not be sent. That casts doubt on its reports, but cannot put it at fault.
    excused_successes: u64,
    excused_exceptions: u32,
}

#[derive(Debug, Default)]
pub(super) struct PoisonDetector {
    evidence: Evidence,
    /// The held messages that have reported by themselves.
    suspects: usize,
}

impl PoisonDetector {
    /// Takes a report of an outage, and returns whether to believe it.
    pub(super) fn report(
        &mut self,
        suspicion: &mut Option<Box<Suspicion>>,
        is_shared: bool,
        was_sent: bool,
        now: Instant,
    ) -> bool {
        self.evidence.reports += 1;
        let evidence = self.evidence;
        let case = suspicion.get_or_insert_with(|| {
            Box::new(Suspicion {
                first: evidence,
                latest: evidence,
                alone_since: None,
                has_reported_alone: false,
                exceptions: 0,
                reported_at: now,
                has_been_sent: false,
                excused_successes: 0,
                excused_exceptions: 0,
            })
        });
        let is_excused = !(was_sent && case.has_been_sent);
        if is_excused {
            case.excused_successes += evidence.successes - case.latest.successes;
            case.alone_since = case.alone_since.map(|then| then + (now - case.reported_at));
        }
        (case.reported_at, case.has_been_sent) = (now, case.has_been_sent || was_sent);
        if case.first.recovered_at != evidence.recovered_at {
            (case.first, case.alone_since, case.excused_successes) = (evidence, None, 0);
        }
        let earlier = std::mem::replace(&mut case.latest, evidence);
        if !is_shared {
            let reports_by_others = (evidence.reports - earlier.reports).saturating_sub(1);
            let is_exception = evidence.successes - earlier.successes > reports_by_others;
            case.exceptions += u32::from(is_exception);
            case.excused_exceptions += u32::from(is_exception && is_excused);
            case.alone_since.get_or_insert(now);
            self.suspects += usize::from(!std::mem::replace(&mut case.has_reported_alone, true));
        }
        // If the outage is back, others will say so, or this one again with no success in between.
        let repeats_itself = !is_shared && evidence.successes > earlier.successes;
        case.exceptions < MOST_EXCEPTIONS && !repeats_itself && !self.contradicts(case, 0)
    }

    pub(super) fn succeeded(&mut self, suspicion: Option<&Suspicion>, now: Instant) {
        self.evidence.successes += 1;
        if suspicion.is_some_and(|case| case.has_reported_alone) {
            self.evidence.recovered_at = Some(now);
        }
    }

    /// Takes a message that is no longer held.
    pub(super) fn forget(&mut self, suspicion: Option<&Suspicion>) {
        self.suspects -= usize::from(suspicion.is_some_and(|case| case.has_reported_alone));
    }

    pub(super) fn assert_suspects_agree<'a>(&self, cases: impl Iterator<Item = &'a Suspicion>) {
        assert_eq!(self.suspects, cases.filter(|case| case.has_reported_alone).count());
    }

    /// Whether the message's next report counts as a plain failure.
    pub(super) fn is_poison(&self, case: &Suspicion, now: Instant) -> bool {
        let is_settled = self.evidence.recovered_at.is_none_or(|then| now >= then + UNSETTLED);
        let has_persisted = case.alone_since.is_some_and(|then| now >= then + BENEFIT_OF_DOUBT);
        let is_contradicted = case.has_been_sent && self.contradicts(case, case.excused_successes);
        case.exceptions - case.excused_exceptions >= MOST_EXCEPTIONS
            || (is_settled && has_persisted && is_contradicted)
    }

    fn contradicts(&self, case: &Suspicion, excused: u64) -> bool {
        let witnesses = self.evidence.successes - case.first.successes - excused;
        case.first.recovered_at == self.evidence.recovered_at
            && witnesses >= self.suspects.clamp(1, ENOUGH_WITNESSES) as u64
    }
}
