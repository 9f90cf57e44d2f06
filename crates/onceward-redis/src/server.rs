//! One Redis server: its connection, and the settings that would make it forget.

use std::time::Duration;

use onceward_core::{Error, redact_url};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, InfoDict, IntoConnectionInfo, RedisError, RedisResult};
use tokio::sync::Mutex;

const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Server {
    url: String,
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Server {
    pub(crate) fn new(url: String) -> Self {
        Self { url, connection: Mutex::default() }
    }

    /// After any error the next call connects anew, which also follows a failover behind one address.
    pub(crate) async fn call<T, F: Future<Output = RedisResult<T>>>(
        &self,
        call: impl FnOnce(MultiplexedConnection) -> F,
    ) -> Result<T, Error> {
        let connection =
            self.connection().await.map_err(|error| self.error("cannot be reached", error))?;
        let result = call(connection).await;
        if result.is_err() {
            self.connection.lock().await.take();
        }
        result.map_err(|error| self.error("failed", error))
    }

    async fn connection(&self) -> RedisResult<MultiplexedConnection> {
        let mut kept = self.connection.lock().await;
        if let Some(connection) = &*kept {
            return Ok(connection.clone());
        }
        let address = self.url.as_str().into_connection_info()?;
        let client =
            Client::open(address.set_tcp_settings(TcpSettings::default().set_nodelay(true)))?;
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        Ok(kept.insert(client.get_multiplexed_async_connection_with_config(&config).await?).clone())
    }

    pub(crate) async fn check_settings(&self, allow_eviction: bool) -> Result<(), Error> {
        let server = self.to_string();
        let read = |mut connection| async move {
            redis::cmd("PING").exec_async(&mut connection).await?;
            Ok(redis::cmd("INFO").query_async::<InfoDict>(&mut connection).await.ok())
        };
        let info = self.call(read).await?;
        let setting = |name| info.as_ref()?.get::<String>(name);
        let major = setting("redis_version")
            .and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        if major.is_some_and(|major| major < 7) {
            return Err(Error::config(format!("{server} is older than version 7; upgrade it")));
        }
        match setting("maxmemory_policy").as_deref() {
            Some("noeviction") => {}
            _ if allow_eviction => {}
            Some(policy) => {
                return Err(Error::config(format!(
                    "{server} has the maxmemory-policy {policy:?}, which drops dedup records without a word; \
                     set it to noeviction, or accept repeats with `allow_eviction(true)`"
                )));
            }
            None => {
                tracing::warn!(server, "the maxmemory-policy cannot be read; it must be noeviction")
            }
        }
        if setting("aof_enabled").as_deref() == Some("0") {
            tracing::warn!(server, "appendonly is off, so a restart forgets finished messages");
        }
        Ok(())
    }

    fn error(&self, what: &str, cause: RedisError) -> Error {
        Error::backend(format!("{self} {what}"), cause)
    }
}

impl std::fmt::Display for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Redis at {}", redact_url(&self.url))
    }
}
