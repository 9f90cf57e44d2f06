//! The order handler behind a hand-written inbox. Each runs as a process, as the example apps do.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use futures_util::StreamExt;
use onceward_examples::batch::SetBased;
use onceward_examples::books::{Books, OrderEvent};
use rdkafka::Message;
use rdkafka::consumer::StreamConsumer;
use serde::Deserialize;
use sqlx::{Connection, PgConnection, Postgres};
use tokio::sync::mpsc;

const BATCH: usize = 500;
const GROUP: usize = 100;

#[derive(clap::Subcommand)]
pub(crate) enum Loop {
    #[command(hide = true)]
    EachAlone(Flags),
    #[command(hide = true)]
    InGroups(Flags),
    #[command(hide = true)]
    InBatches(Flags),
}

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[arg(long)]
    name: String,
    #[arg(long)]
    topic: String,
    #[arg(long)]
    database: String,
    #[arg(long)]
    connections: usize,
    #[arg(long, default_value_t = 0)]
    handler_ms: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Order {
    message_id: String,
    order_id: String,
    product_id: i64,
    quantity: i64,
}

impl Order {
    fn event(&self) -> OrderEvent<'_> {
        let Self { message_id, order_id, product_id, quantity } = self;
        OrderEvent {
            message_id,
            order_id,
            product_id: *product_id,
            quantity: *quantity,
            outcome_unknown: false,
        }
    }
}

impl Loop {
    /// Deals the orders out by key, to workers with a connection each.
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let (Self::EachAlone(flags) | Self::InGroups(flags) | Self::InBatches(flags)) = &self;
        let (mut workers, delay) = (Vec::new(), Duration::from_millis(flags.handler_ms));
        for _ in 0..flags.connections {
            let (conn, (sender, orders)) =
                (PgConnection::connect(&flags.database).await?, mpsc::channel(4 * BATCH));
            match self {
                Self::EachAlone(_) => tokio::spawn(each_alone(conn, orders, delay)),
                Self::InGroups(_) => tokio::spawn(together(conn, orders, false)),
                Self::InBatches(_) => tokio::spawn(together(conn, orders, true)),
            };
            workers.push(sender);
        }
        let (consumer, hasher) =
            (super::subscribe::<StreamConsumer, _>(&flags.name, &flags.topic)?, RandomState::new());
        eprintln!("the consumer started");
        let mut records = consumer.stream();
        while let Some(record) = records.next().await {
            let order: Order = serde_json::from_slice(record?.payload().unwrap_or_default())?;
            let worker = &workers[hasher.hash_one(&order.order_id) as usize % workers.len()];
            anyhow::ensure!(worker.send(order).await.is_ok(), "a worker failed");
        }
        Ok(())
    }
}

async fn each_alone(
    mut conn: PgConnection,
    mut orders: mpsc::Receiver<Order>,
    delay: Duration,
) -> sqlx::Result<()> {
    while let Some(order) = orders.recv().await {
        let mut tx = conn.begin().await?;
        let mark = sqlx::query("INSERT INTO processed (id) VALUES ($1) ON CONFLICT DO NOTHING");
        if mark.bind(&order.message_id).execute(&mut *tx).await?.rows_affected() == 1 {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            Postgres::record(&mut tx, order.event()).await?;
        }
        tx.commit().await?;
    }
    Ok(())
}

/// Groups that are not set-based deadlock on shared rows, so they run only on the spread workload.
async fn together(
    mut conn: PgConnection,
    mut orders: mpsc::Receiver<Order>,
    is_set_based: bool,
) -> sqlx::Result<()> {
    let mut batch = Vec::new();
    while orders.recv_many(&mut batch, if is_set_based { BATCH } else { GROUP }).await > 0 {
        let mut tx = conn.begin().await?;
        let mark = sqlx::query_scalar(
            "INSERT INTO processed (id) SELECT unnest($1::text[]) ON CONFLICT DO NOTHING RETURNING id",
        );
        let ids = Vec::from_iter(batch.iter().map(|order| &*order.message_id));
        let mut new: HashSet<String> =
            mark.bind(ids).fetch_all(&mut *tx).await?.into_iter().collect();
        let events = Vec::from_iter(
            batch.iter().filter(|order| new.remove(&order.message_id)).map(Order::event),
        );
        if is_set_based {
            Postgres::record_all(&mut tx, &events).await?;
        } else {
            for event in events {
                Postgres::record(&mut tx, event).await?;
            }
        }
        tx.commit().await?;
        batch.clear();
    }
    Ok(())
}
