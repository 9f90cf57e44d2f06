use tokio::sync::watch;

/// Watches a consumer from elsewhere. Get it from [`Consumer::handle`](super::Consumer::handle).
#[derive(Clone, Debug)]
pub struct Handle(pub(super) watch::Receiver<Status>);

impl Handle {
    /// How the consumer is doing now, or was when it stopped.
    pub fn status(&self) -> Status {
        self.0.borrow().clone()
    }

    /// Waits for a status that meets the condition. `None` means that the consumer stopped first.
    pub async fn wait_until(&self, condition: impl FnMut(&Status) -> bool) -> Option<Status> {
        self.0.clone().wait_for(condition).await.ok().map(|status| status.clone())
    }
}

/// How a consumer is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Whether it has connected and not yet stopped.
    pub is_running: bool,
    /// What it has done since it started.
    pub counts: Counts,
    /// Deliveries received and not yet settled.
    pub held: usize,
    /// The held deliveries that are being run.
    pub in_flight: usize,
    /// What keeps it from making progress.
    pub problems: Vec<Problem>,
}

impl Status {
    /// Whether it is running, and is either making progress or has nothing to do.
    pub fn is_healthy(&self) -> bool {
        self.is_running && self.problems.is_empty()
    }
}

/// What has happened to a consumer's deliveries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Had their effect.
    pub applied: u64,
    /// Were skipped, because their effect existed.
    pub duplicates: u64,
    /// Attempts that failed and were followed by another.
    pub retried: u64,
    /// Went to the dead letters.
    pub parked: u64,
    /// Failed under at most once, and are gone.
    pub dropped: u64,
    /// Attempts whose lease ran out or was taken over.
    pub lost_leases: u64,
    /// Arrived with a timestamp older than their retention, so that a duplicate could have gone unseen.
    pub older_than_retention: u64,
}

/// Why a consumer is unhealthy. It holds its messages, and recovers by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Problem {
    /// A broker cannot be reached.
    BrokerDown,
    /// The store cannot be reached or cannot write.
    StoreDown,
    /// A dead letter could not be stored.
    DeadLettersDown,
    /// The handler reported a dependency down.
    DependencyDown,
    /// So many messages were parked that only one is tried every 30 seconds.
    Braked,
    /// Messages are held, and none has been settled for as long as the handler time-out.
    Stalled,
}
