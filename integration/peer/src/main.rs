//! The order handler on mq-bridge: its PostgreSQL dedup, 16 workers, and a transaction a message.

use clap::Parser;
use mq_bridge::{CanonicalMessage, Handled, HandlerError, Route};
use serde::Deserialize;
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;

const WORKERS: u32 = 16;

#[derive(Parser)]
struct Flags {
    #[arg(long)]
    name: String,
    #[arg(long)]
    kafka: String,
    #[arg(long)]
    topic: String,
    #[arg(long)]
    database: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Order {
    message_id: String,
    order_id: String,
    product_id: i64,
    quantity: i64,
}

async fn place_order(pool: &PgPool, body: &[u8]) -> anyhow::Result<()> {
    let (order, mut tx) = (serde_json::from_slice::<Order>(body)?, pool.begin().await?);
    sqlx::query(
        "INSERT INTO order_events (message_id, order_id, product_id, quantity, outcome_unknown)
        VALUES ($1, $2, $3, $4, false)",
    )
    .bind(order.message_id)
    .bind(order.order_id)
    .bind(order.product_id)
    .bind(order.quantity)
    .execute(&mut *tx)
    .await?;
    sqlx::query(
        "INSERT INTO stock (product_id, quantity) VALUES ($1, $2)
        ON CONFLICT (product_id) DO UPDATE SET quantity = stock.quantity + excluded.quantity",
    )
    .bind(order.product_id)
    .bind(-order.quantity)
    .execute(&mut *tx)
    .await?;
    Ok(tx.commit().await?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Flags { name, kafka, topic, database } = Flags::parse();
    let pool = PgPoolOptions::new().max_connections(WORKERS).test_before_acquire(false);
    let pool = pool.connect(&database).await?;
    let route: Route = serde_json::from_value(serde_json::json!({"input": {
        "middlewares": [
            {"deduplication": {"store": database, "ttl_seconds": 86_400, "key": "${payload:messageId}"}}
        ],
        "kafka": {
            "url": kafka, "topic": topic, "group_id": name,
            "consumer_options": [["auto.offset.reset", "earliest"], ["fetch.queue.backoff.ms", "10"]],
        },
    }}))?;
    let handler = move |message: CanonicalMessage| {
        let pool = pool.clone();
        async move {
            let placed = place_order(&pool, &message.payload).await;
            placed.map(|()| Handled::Ack).map_err(HandlerError::Retryable)
        }
    };
    let _running =
        route.with_concurrency(WORKERS as usize).with_handler(handler).run(&name).await?;
    eprintln!("the consumer started");
    std::future::pending().await
}
