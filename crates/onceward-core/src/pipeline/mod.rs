//! The driver: carries events to the scheduler, and its actions to sources and the guarantee.

mod identify;
mod link;
mod park;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, join_all};
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, Sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use self::identify::identify;
use self::link::Link;
use crate::consumer::Settings;
use crate::dead_letter::clean;
use crate::guarantee::{Guarantee, Job, Ledger, Report};
use crate::scheduler::{Action, Scheduler, StreamId, Ticket};
use crate::source::{Event, MessageSource, Room};
use crate::store::Owner;
use crate::{Error, Id, Problem, Status};

/// The end of the drain time that is kept for giving back claims and closing sources.
const WIND_UP: Duration = Duration::from_secs(2);

/// Everything that a consumer runs with.
pub(crate) struct Parts {
    pub(crate) settings: Arc<Settings>,
    pub(crate) sources: Vec<(Box<dyn MessageSource>, Id)>,
    pub(crate) longest_hold: Option<Duration>,
    pub(crate) guarantee: Arc<dyn Guarantee>,
    pub(crate) ledger: Option<(Ledger, BoxFuture<'static, ()>)>,
    pub(crate) status: watch::Sender<Status>,
}

enum Finished {
    Ran(Report),
    Parked(Vec<(Ticket, bool)>),
}

struct Pipeline {
    settings: Arc<Settings>,
    scheduler: Scheduler,
    links: Vec<Link>,
    guarantee: Arc<dyn Guarantee>,
    ledger: Option<Ledger>,
    tasks: JoinSet<Finished>,
    cancel: CancellationToken,
    timer: Pin<Box<Sleep>>,
    status: watch::Sender<Status>,
    is_draining: bool,
    failure: Option<Error>,
}

pub(crate) async fn run(parts: Parts, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    let Parts { settings, sources, longest_hold, guarantee, ledger, status } = parts;
    let (ledger, ledger_service) = ledger.unzip();
    let mut shutdown = pin!(shutdown);
    let links = tokio::select! {
        biased;
        () = &mut shutdown => return Ok(()),
        links = connect(&settings, sources, ledger.as_ref()) => links?,
    };
    let _ledger_service = ledger_service
        .map(|service| AbortOnDropHandle::new(tokio::spawn(service.in_current_span())));
    let now = Instant::now();
    let capacity = guarantee.capacity(&settings);
    let mut pipeline = Pipeline {
        scheduler: Scheduler::new(settings.clone(), capacity, longest_hold, Owner::random().0, now),
        tasks: JoinSet::new(),
        cancel: CancellationToken::new(),
        timer: Box::pin(sleep_until(now)),
        is_draining: false,
        failure: None,
        settings,
        links,
        guarantee,
        ledger,
        status,
    };
    tracing::info!("the consumer started");
    tokio::select! {
        biased;
        () = shutdown => {}
        () = pipeline.work_until(Pipeline::is_over) => {}
    }
    pipeline.shut_down().await
}

async fn connect(
    settings: &Settings,
    sources: Vec<(Box<dyn MessageSource>, Id)>,
    ledger: Option<&Ledger>,
) -> Result<Vec<Link>, Error> {
    if let Some(ledger) = ledger {
        ledger.open().await?;
    }
    let mut links = Vec::new();
    for (source, id) in sources {
        links.push(Link::new(source.subscribe(&settings.name).await?.into(), id));
    }
    Ok(links)
}

impl Pipeline {
    fn is_over(&self) -> bool {
        let has_ended = self.links.iter().all(|link| link.has_ended);
        self.failure.is_some() || (has_ended && self.scheduler.held() == 0)
    }

    async fn work_until(&mut self, is_done: fn(&Self) -> bool) {
        loop {
            self.act(Instant::now());
            if is_done(self) {
                return;
            }
            poll_fn(|context| self.poll_events(context)).await;
        }
    }

    async fn shut_down(mut self) -> Result<(), Error> {
        self.is_draining = true;
        let wind_up = WIND_UP.min(self.settings.drain / 4);
        let cut_off = Instant::now() + self.settings.drain - wind_up;
        let is_idle: fn(&Self) -> bool = |pipeline| pipeline.tasks.is_empty();
        if timeout_at(cut_off, self.work_until(is_idle)).await.is_err() {
            tracing::warn!(running = self.scheduler.running(), "the drain time is up; cancelling");
            self.cancel.cancel();
            let _ = timeout_at(cut_off + wind_up / 3, self.work_until(is_idle)).await;
        }
        // Nothing may be running once its message has been given back.
        self.tasks.abort_all();
        let closed = async {
            self.tasks.shutdown().await;
            join_all(self.links.into_iter().map(Link::close)).await
        };
        if timeout_at(cut_off + wind_up * 3 / 4, closed).await.is_err() {
            tracing::warn!("a source did not close in time; its broker will deliver again");
        }
        tracing::info!("the consumer stopped");
        self.failure.map_or(Ok(()), Err)
    }

    /// Polls every source of events once, so that none can starve another.
    fn poll_events(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let now = Instant::now();
        let mut woke = self.timer.poll_unpin(context).is_ready();
        while let Poll::Ready(Some(finished)) = self.tasks.poll_join_next(context) {
            woke = true;
            self.finish(finished, now);
            while let Some(finished) = self.tasks.try_join_next() {
                self.finish(finished, now);
            }
        }
        for source in 0..self.links.len() {
            let room = if self.is_draining { Room::new(0, 0) } else { self.scheduler.room(source) };
            if let Poll::Ready(event) = self.links[source].poll_event(room, context) {
                woke = true;
                self.receive(source, event, now);
            }
        }
        if woke { Poll::Ready(()) } else { Poll::Pending }
    }

    fn finish(&mut self, finished: Result<Finished, JoinError>, now: Instant) {
        match resume_panic(finished.map(Some)) {
            Some(Finished::Ran(report)) => self.scheduler.ran(report, now),
            Some(Finished::Parked(results)) => {
                for (ticket, is_stored) in results {
                    self.scheduler.parked(ticket, is_stored, now);
                }
            }
            None => {}
        }
    }

    fn receive(&mut self, source: usize, event: Result<Event, Error>, now: Instant) {
        let link = &mut self.links[source];
        match event {
            Ok(Event::Deliveries(deliveries)) => {
                for delivery in deliveries {
                    self.scheduler.admit(source, identify(delivery, &link.id, &self.settings), now);
                }
            }
            Ok(Event::Revoked(revocation)) => {
                self.scheduler.revoke(StreamId { source, stream: revocation.stream() });
                link.revocations.push(revocation);
            }
            Ok(Event::Disconnected(error)) => {
                tracing::warn!(
                    error = clean(&error.to_string()),
                    "a broker was lost; waiting for it"
                );
                link.is_connected = false;
            }
            Ok(Event::Reconnected) => {
                tracing::info!("a broker is back");
                link.is_connected = true;
            }
            Ok(Event::Ended) => link.has_ended = true,
            Err(error) => {
                link.has_ended = true;
                self.failure.get_or_insert(error);
            }
        }
    }

    fn act(&mut self, now: Instant) {
        let is_stuck = self.ledger.as_ref().is_some_and(Ledger::is_stuck);
        self.scheduler.advance(now);
        if !self.is_draining && !is_stuck {
            self.scheduler.start(now);
        }
        let mut to_park = BTreeMap::<_, Vec<_>>::new();
        while let Some(action) = self.scheduler.next_action() {
            match action {
                Action::Run(jobs) => self.spawn_group(jobs),
                Action::Park(item) => to_park.entry(item.source).or_default().push(item),
                Action::Settle { source, receipt } => self.links[source].settle(receipt),
                Action::SetPaused(id, paused) => {
                    self.links[id.source].subscription.set_paused(id.stream, paused)
                }
                Action::Stopped(id) => self.links[id.source].stopped(id.stream),
            }
        }
        for (source, batch) in to_park {
            let subscription = self.links[source].subscription.clone();
            let parked =
                park::park(batch, subscription, self.ledger.clone(), self.settings.clone());
            self.tasks.spawn(parked.map(Finished::Parked).in_current_span());
        }
        self.links.iter_mut().for_each(Link::flush);
        let wake = self.scheduler.next_wake(now);
        if wake != self.timer.deadline() {
            self.timer.as_mut().reset(wake);
        }
        self.publish_status(is_stuck, now);
    }

    fn spawn_group(&mut self, jobs: Vec<Job>) {
        let (guarantee, cancel) = (self.guarantee.clone(), self.cancel.clone());
        let solitude = self.settings.solitude.clone();
        let group = async move {
            let _turn = if jobs.iter().any(|job| job.alone) {
                Either::Left(solitude.write().await)
            } else {
                Either::Right(solitude.read().await)
            };
            Finished::Ran(guarantee.run(jobs, &cancel).await)
        };
        self.tasks.spawn(group.in_current_span());
    }

    fn publish_status(&self, is_stuck: bool, now: Instant) {
        let is_cut_off = self.links.iter().any(|link| !link.is_connected);
        let mut problems: Vec<_> = (self.scheduler.problems(now))
            .chain(is_stuck.then_some(Problem::StoreDown))
            .chain(is_cut_off.then_some(Problem::BrokerDown))
            .collect();
        problems.sort_unstable();
        problems.dedup();
        let status = Status {
            is_running: true,
            counts: self.scheduler.counts(),
            held: self.scheduler.held(),
            in_flight: self.scheduler.running(),
            problems,
        };
        self.status.send_if_modified(|shown| {
            if shown.problems != status.problems {
                match status.problems.as_slice() {
                    [] => tracing::info!("the consumer is healthy again"),
                    problems => tracing::warn!(?problems, "the consumer is unhealthy"),
                }
            }
            std::mem::replace(shown, status) != *shown
        });
    }
}

/// Handlers' panics are caught where they happen, so one that ends a task is a bug to pass on.
fn resume_panic<T: Default>(result: Result<T, JoinError>) -> T {
    match result.map_err(JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_cancelled)) => T::default(),
    }
}
