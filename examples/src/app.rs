//! The flags that every server app takes, and the guarantee that they choose.

use std::time::Duration;

use anyhow::bail;
use onceward::sqlx::{MySql, Pool, Postgres, Sqlite};
use onceward::{
    Consumer, ConsumerBuilder, Id, Inbox, KafkaSource, Lanes, RabbitSource, RedisStore,
    RocketMqSource, redact_url, shutdown_signal,
};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::books::{self, Books};
use crate::local;
use crate::orders::{PlaceOrder, PlaceOrderOn};

const DEFAULT_CONNECTIONS: u32 = 16;
/// Lets two processes fit into PostgreSQL's default limit.
const MOST_CONNECTIONS: u32 = 40;

/// Where orders come from. A broker is used only if its flag is given.
#[derive(clap::Args)]
pub struct Brokers {
    /// Kafka's bootstrap servers
    #[arg(long, value_name = "HOST:PORT", requires = "topic")]
    pub kafka: Option<String>,
    /// The Kafka topic
    #[arg(long, value_name = "T", requires = "kafka")]
    pub topic: Option<String>,
    /// RabbitMQ's URL
    #[arg(long, value_name = "URL", requires = "queue")]
    pub amqp: Option<String>,
    /// The RabbitMQ queue
    #[arg(long, value_name = "Q", requires = "amqp")]
    pub queue: Option<String>,
    /// The gRPC address of RocketMQ's proxy
    #[arg(long, value_name = "HOST:PORT", requires = "rocketmq_topic")]
    pub rocketmq: Option<String>,
    /// The RocketMQ topic
    #[arg(long, value_name = "T", requires = "rocketmq")]
    pub rocketmq_topic: Option<String>,
}

impl Brokers {
    /// Adds a source for each broker that was named.
    pub fn attach(self, mut consumer: ConsumerBuilder) -> anyhow::Result<ConsumerBuilder> {
        if self.kafka.is_none() && self.amqp.is_none() && self.rocketmq.is_none() {
            bail!(
                "name a broker: --kafka with --topic, --amqp with --queue, or --rocketmq with --rocketmq-topic"
            );
        }
        if let Some((servers, topic)) = self.kafka.zip(self.topic) {
            consumer = consumer.source(KafkaSource::new(servers).topic(topic));
        }
        if let Some((url, queue)) = self.amqp.zip(self.queue) {
            consumer = consumer.source(RabbitSource::new(url).queue(queue));
        }
        if let Some((proxy, topic)) = self.rocketmq.zip(self.rocketmq_topic) {
            consumer = consumer.source(RocketMqSource::new(proxy).topic(topic));
        }
        Ok(consumer)
    }
}

/// Where orders are recorded, and how.
#[derive(clap::Args)]
pub struct App {
    /// The consumer's name, and its Kafka and RocketMQ group
    #[arg(long, default_value = "billing")]
    pub name: String,
    /// A postgres://, mysql:// or sqlite: URL
    #[arg(long, value_name = "URL", default_value = local::POSTGRES)]
    pub database: String,
    /// Use the leased guarantee on this Redis, instead of the transactional one
    #[arg(long, value_name = "URL")]
    pub redis: Option<String>,
    /// Wait this long inside the handler
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub handler_ms: u64,
    /// How many handlers run at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub concurrency: Option<u32>,
    /// How many attempts a message gets before it is parked
    #[arg(long, value_name = "N", default_value_t = 5)]
    pub max_attempts: u32,
}

impl App {
    /// A consumer of orders that still needs its sources.
    pub fn consumer(&self) -> ConsumerBuilder {
        let consumer = Consumer::builder(&self.name)
            .id(Id::json("/messageId"))
            .lanes(Lanes::by(Id::json("/orderId")))
            .max_attempts(self.max_attempts);
        match self.concurrency {
            Some(handlers) => consumer.concurrency(handlers as usize),
            None => consumer,
        }
    }

    /// The kind of database that `--database` names.
    pub fn engine(&self) -> anyhow::Result<Engine> {
        match self.database.split(':').next() {
            Some("postgres" | "postgresql") => Ok(Engine::Postgres),
            Some("mysql" | "mariadb") => Ok(Engine::MySql),
            Some("sqlite") => Ok(Engine::Sqlite),
            _ => bail!(
                "--database takes a postgres://, mysql:// or sqlite: URL, not {}",
                redact_url(&self.database)
            ),
        }
    }

    /// A pool with a connection for each handler, and the tables created.
    pub async fn pool<DB: Books>(&self) -> anyhow::Result<Pool<DB>> {
        books::open(
            &self.database,
            self.concurrency.unwrap_or(DEFAULT_CONNECTIONS).min(MOST_CONNECTIONS),
        )
        .await
    }

    /// The order handler.
    pub fn place_order(&self) -> PlaceOrder {
        PlaceOrder { delay: Duration::from_millis(self.handler_ms) }
    }

    /// Handles orders until SIGTERM or Ctrl-C.
    pub async fn run(&self, consumer: ConsumerBuilder) -> anyhow::Result<()> {
        log_to_stderr();
        match self.engine()? {
            Engine::Postgres => self.run_on::<Postgres>(consumer).await,
            Engine::MySql => self.run_on::<MySql>(consumer).await,
            Engine::Sqlite => self.run_on::<Sqlite>(consumer).await,
        }
    }

    async fn run_on<DB: Books>(&self, consumer: ConsumerBuilder) -> anyhow::Result<()> {
        let shutdown = shutdown_signal();
        let pool = self.pool::<DB>().await?;
        let consumer = match &self.redis {
            Some(url) => {
                consumer.leased(RedisStore::new(url), PlaceOrderOn(self.place_order(), pool))
            }
            None => consumer.transactional(Inbox::new(pool), self.place_order()),
        };
        Ok(consumer.run_until(shutdown).await?)
    }
}

/// A kind of database.
pub enum Engine {
    /// PostgreSQL.
    Postgres,
    /// MySQL or MariaDB.
    MySql,
    /// SQLite.
    Sqlite,
}

/// Writes the consumer's log to standard error.
pub fn log_to_stderr() {
    // lapin logs as errors what the source expects and handles, such as a queue to be created.
    let filter =
        Targets::new().with_default(LevelFilter::INFO).with_target("lapin", LevelFilter::OFF);
    tracing_subscriber::fmt().with_writer(std::io::stderr).finish().with(filter).init();
}
