//! What a guarantee can report about a job, and the one table that says what follows from it.

use std::time::Duration;

use crate::base::backoff::Backoff;
use crate::base::failure::{Failure, Reason};
use crate::base::job::{Isolation, Job, Ticket};
use crate::base::settings::Settings;
use crate::base::tally::Tally;

/// How a message is tried again that another owner has.
pub(crate) const BUSY_POLL: Backoff = Backoff::millis(50, 500);
/// How a message is tried again whose report of an outage is not believed.
pub(crate) const DOUBTED_POLL: Backoff = Backoff::millis(200, 5_000);
/// Being in flight at one crash is ordinary. At this many, the message may be the cause.
const INTERRUPTIONS_BEFORE_ISOLATION: u32 = 2;

/// The end of a group.
#[derive(Debug, Default)]
pub(crate) struct Report {
    /// Those that were not handed in early, in the order of their jobs.
    pub(crate) outcomes: Outcomes,
    /// How long each message held the others up, in a group that went through.
    pub(crate) time_each: Option<Duration>,
    /// From its start to its end, which the pipeline measures.
    pub(crate) took: Duration,
}

pub(crate) type Outcomes = Vec<(Ticket, Outcome)>;

/// What happened to a job. `is_shared` means that another message of its group may be the cause.
#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    /// It had its effect, and the store says so.
    Applied,
    /// Its effect existed already.
    Duplicate,
    /// Its handler returned an error, panicked or timed out.
    Failed(Failure),
    /// It has no usable id or body. The store was not asked.
    Unreadable(Failure),
    /// Its record keeps it from running: its attempts are used up, say, or its content conflicts.
    Refused(Failure),
    /// Its handler ended the transaction, so another run could repeat what it wrote.
    Escaped(Failure),
    /// A message with its key is in the dead-letter queue.
    CopyOfParked(Failure),
    /// An operator wants it parked, or it is still to be after its last attempt.
    GivenUp(Failure),
    /// Earlier messages of its lane are in the waiting room.
    LaneWaits,
    /// It failed under at most once, which had marked it done.
    Dropped,
    /// The same, because a dependency is down.
    DroppedInOutage {
        pause: Option<Duration>,
    },
    /// Another owner has it.
    Busy,
    LeaseLost,
    /// It was in flight at several crashes.
    Suspected(Isolation),
    /// Its handler said so, and perhaps for how long.
    DependencyDown {
        is_shared: bool,
        /// If not, nothing in the message can be the cause.
        was_sent: bool,
        outcome_unknown: bool,
        pause: Option<Duration>,
    },
    /// The store failed once a handler had run in its transaction, which that handler can have caused.
    TransactionLost {
        is_shared: bool,
    },
    /// The store failed before any handler ran.
    StoreDown,
    /// Its group met a lock time-out or a deadlock.
    Contended,
    /// Its group failed, and it may have had no part in that.
    GroupFailed,
    /// Its own handler failed in a shared transaction, so the fault may be the group's.
    FailedInGroup,
    /// A shutdown cut its handler off.
    Cancelled,
    NotRun,
}

impl Outcome {
    /// The table of outcomes. `docs/failures.md` tells users the same.
    #[rustfmt::skip]
    pub(crate) fn rule(&self, settings: &Settings) -> Rule<'_> {
        use {Attempt::*, Company::*, Counter as C, Isolation::*, Next::*, Outcome::*, Signal::*};

        let may_retry = |failure: &Failure| {
            failure.reason != Reason::Rejected
                && !failure.reason.is_bad_input()
                && failure.attempts < settings.attempts_in_all()
        };
        let later = |failure: &Failure| settings.delay_in_room(failure).is_some();
        let (attempt, next, company, [store, dependency, parking], counter) = match self {
            //                                                                 circuit breakers:
            //                                       attempt   next      company     store  dependency parking  counter
            Applied                              => (Free,     Settle,   Same,       [Up,    Up,    Up   ], C::Applied),
            Duplicate                            => (Free,     Settle,   Same,       [Up,    Quiet, Quiet], C::Duplicates),
            Dropped                              => (Free,     Settle,   Same,       [Up,    Quiet, Quiet], C::Dropped),
            DroppedInOutage { .. }               => (Free,     Settle,   Same,       [Up,    Down,  Quiet], C::Dropped),
            Failed(f) if may_retry(f) && later(f) => (Spent(f), Later(f), OwnGroup,  [Up,    Quiet, Maybe], C::Retried),
            Failed(f) if may_retry(f)            => (Spent(f), Retry(f), OwnGroup,   [Up,    Quiet, Maybe], C::Retried),
            Failed(f)                            => (Spent(f), Park(f),  Same,       [Up,    Quiet, Down ], C::Parked),
            Unreadable(f)                        => (Free,     Park(f),  Same,       [Quiet, Quiet, Down ], C::Parked),
            Refused(f)                           => (Free,     Park(f),  Same,       [Up,    Quiet, Down ], C::Parked),
            Escaped(f)                           => (Free,     ParkInTurn(f), Same,  [Quiet, Quiet, Down ], C::Parked),
            CopyOfParked(f)                      => (Free,     Park(f),  Same,       [Up,    Quiet, Quiet], C::Parked),
            GivenUp(f)                           => (Free,     Park(f),  Same,       [Quiet, Quiet, Quiet], C::Parked),
            LaneWaits                            => (Free,     Follow,   Same,       [Up,    Quiet, Quiet], C::None),
            Busy                                 => (Free,     Poll,     Same,       [Up,    Quiet, Quiet], C::None),
            LeaseLost                            => (Free,     Soon,     Same,       [Up,    Quiet, Quiet], C::LostLeases),
            Suspected(Consumer)                  => (Free,     Now,      Isolated(Consumer), [Up, Quiet, Quiet], C::None),
            Suspected(Process)                   => (Free,     Stable,   Isolated(Process),  [Up, Quiet, Quiet], C::None),
            DependencyDown { is_shared: true, .. } => (Free,     Now,      Halved,     [Up,    Maybe, Quiet], C::None),
            DependencyDown { .. }                => (Free,     Probe,    OwnGroup,   [Up,    Maybe, Quiet], C::None),
            TransactionLost { is_shared: true }  => (Free,     Now,      Halved,     [Maybe, Quiet, Quiet], C::None),
            TransactionLost { is_shared: false } => (Free,     Probe,    OwnGroup,   [Maybe, Quiet, Quiet], C::None),
            StoreDown                            => (Free,     Now,      Same,       [Down,  Quiet, Quiet], C::None),
            Contended                            => (Free,     Now,      AllSmaller, [Up,    Quiet, Quiet], C::None),
            GroupFailed                          => (Free,     Now,      Halved,     [Up,    Quiet, Quiet], C::None),
            FailedInGroup                        => (Free,     Now,      OwnGroup,   [Up,    Quiet, Quiet], C::None),
            Cancelled | NotRun                   => (Free,     Now,      Same,       [Quiet, Quiet, Quiet], C::None),
        };
        let pause = match self {
            DependencyDown { pause, .. } | DroppedInOutage { pause } => *pause,
            _ => None,
        };
        Rule { attempt, next, company, store, dependency, pause, parking, counter }
    }

    /// The outcome of a job that has its claim, if its history keeps it from running now.
    pub(crate) fn before_run(job: &Job, tally: &Tally, settings: &Settings) -> Option<Self> {
        // A message that kills the process is not kept for later. One that has waited gets its attempt, also if
        // the schedule has been shortened meanwhile.
        let allowed = settings
            .attempts_in_all()
            .max(job.failure_in_row().map_or(0, |last| last.attempts.saturating_add(1)));
        let left = allowed
            .saturating_sub(tally.attempts())
            .min(settings.max_attempts.saturating_sub(tally.crashes));
        let (reason, error) = if job.identity.is_too_old {
            (Reason::TooOld, "it is older than the retention, and may have been applied")
        } else if left > 0 {
            let is_suspect = tally.interruptions >= INTERRUPTIONS_BEFORE_ISOLATION;
            let needed = if left == 1 { Isolation::Process } else { Isolation::Consumer };
            return (is_suspect && job.isolation < Some(needed)).then_some(Self::Suspected(needed));
        } else if tally.crashes > 0 {
            (Reason::Crashed, "the process died while it ran only this message")
        } else {
            (Reason::Failed, tally.last_error.as_deref().unwrap_or_default())
        };
        Some(Self::Refused(Failure::new(reason, error).after(tally)))
    }
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rule<'a> {
    pub(crate) attempt: Attempt<'a>,
    pub(crate) next: Next<'a>,
    pub(crate) company: Company,
    pub(crate) store: Signal,
    pub(crate) dependency: Signal,
    /// How long that breaker stays open at least, whether or not the report is believed.
    pub(crate) pause: Option<Duration>,
    /// For the breaker that opens when too many messages are parked.
    pub(crate) parking: Signal,
    pub(crate) counter: Counter,
}

impl Rule<'_> {
    /// Whether a call to the store may have gone through unanswered.
    pub(crate) fn lost_the_store(&self) -> bool {
        matches!(self.store, Signal::Down | Signal::Maybe)
    }

    /// Whether the handler spent an attempt, or the store is down.
    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.attempt, Attempt::Spent(_)) || self.store == Signal::Down
    }

    /// Whether only the head of a lane may follow it. Any other message counts as not run.
    pub(crate) fn is_for_heads(&self) -> bool {
        use Next::*;
        matches!(self.next, Park(_) | ParkInTurn(_) | Retry(_) | Later(_) | Follow | Poll)
            || matches!(self.company, Company::Isolated(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Attempt<'a> {
    Free,
    /// The store counts this failure.
    Spent(&'a Failure),
}

/// What is done with the delivery. All but the first three run it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next<'a> {
    Settle,
    /// It is counted and settled once its dead letter is stored.
    Park(&'a Failure),
    /// The same, but a follower keeps this outcome until it leads its lane, and does not run again.
    ParkInTurn(&'a Failure),
    Now,
    /// After the backoff, or the wait that the handler asked for.
    Retry(&'a Failure),
    /// From the waiting room, after its delay there.
    Later(&'a Failure),
    /// From the waiting room, in its turn.
    Follow,
    /// After the first wait of [`BUSY_POLL`].
    Soon,
    /// After [`BUSY_POLL`], for longer each time.
    Poll,
    /// As a probe if its report is believed, and otherwise after [`DOUBTED_POLL`].
    Probe,
    /// Once the process has outlived any one run of a handler.
    Stable,
}

/// Whom it runs with next time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Company {
    Same,
    /// All groups get smaller. Its own is halved if that keeps happening.
    AllSmaller,
    /// A group of at most half the size.
    Halved,
    /// A group of its own.
    OwnGroup,
    /// A group of its own, with no other group beside it.
    Isolated(Isolation),
}

/// What it tells a circuit breaker. While one is open, only probes start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    Quiet,
    /// From a probe, this closes it.
    Up,
    /// This opens it, or for parking counts towards that.
    Down,
    /// A report of an outage counts as `Down` if it is believed. For parking, this only keeps it open.
    Maybe,
}

/// Which of the [`Counts`](crate::Counts) moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counter {
    None,
    Applied,
    Duplicates,
    Dropped,
    Retried,
    Parked,
    LostLeases,
}
