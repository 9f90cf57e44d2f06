use std::fmt;
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use onceward_core::store::{Claim, Claimed, DedupStore, Update};
use onceward_core::{Error, Key};
use redis::{FromRedisValue, Script};

use crate::format;
use crate::server::Server;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("records.lua")));

/// Remembers messages in Redis: one string for each, which expires with its retention.
///
/// It is only as durable as the server. A restart without `appendonly`, or a failover to a replica
/// that lags, forgets records, and copies of those messages then run again without a warning.
#[derive(Clone)]
pub struct RedisStore {
    server: Arc<Server>,
    allow_eviction: bool,
}

impl RedisStore {
    /// A store at a URL such as `redis://:password@host:6379/0`. It connects when first used.
    pub fn new(url: impl Into<String>) -> Self {
        Self { server: Arc::new(Server::new(url.into())), allow_eviction: false }
    }

    /// Accepts a `maxmemory-policy` other than `noeviction`, under which a full server drops records
    /// and messages repeat. By default that is refused, and a full server pauses the consumer.
    #[must_use]
    pub fn allow_eviction(self, allowed: bool) -> Self {
        Self { allow_eviction: allowed, ..self }
    }

    async fn run<A: FromRedisValue>(&self, requests: Vec<(&Key, String)>) -> Result<Vec<A>, Error> {
        let mut script = SCRIPT.prepare_invoke();
        for (key, request) in requests {
            script.key(format::redis_key(key)).arg(request);
        }
        self.server
            .call(|mut connection| async move { script.invoke_async(&mut connection).await })
            .await
    }
}

#[async_trait]
impl DedupStore for RedisStore {
    async fn open(&self) -> Result<(), Error> {
        self.server.check_settings(self.allow_eviction).await?;
        // Shows now whether this user may run scripts.
        self.update(&[]).await.map(drop)
    }

    async fn claim(&self, claims: &[Claim]) -> Result<Vec<Claimed>, Error> {
        let requests = claims.iter().map(|claim| (&claim.key, format::claim_request(claim)));
        let answers: Vec<String> = self.run(requests.collect()).await?;
        let answers: Option<_> = answers.iter().map(|answer| format::claimed(answer)).collect();
        answers.ok_or_else(|| {
            Error::backend(self.server.to_string(), "a record is in an unknown format")
        })
    }

    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>, Error> {
        let requests =
            updates.iter().map(|update| (&update.claim.key, format::update_request(update)));
        self.run(requests.collect()).await
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisStore").field(&self.server.to_string()).finish()
    }
}
