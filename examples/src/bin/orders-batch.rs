//! Applies each order once, in batches and with set-based SQL.

use clap::Parser;
use onceward::sqlx::{MySql, Postgres, Sqlite};
use onceward_examples::app::{App, Brokers, Engine};
use onceward_examples::batch::{PlaceOrders, PlaceOrdersOn, SetBased};
use onceward_examples::monitor::log_to_stderr;

/// Applies each order once, in batches and with set-based SQL
#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    brokers: Brokers,
    #[command(flatten)]
    app: App,
}

async fn run<DB: SetBased>(Flags { brokers, app }: Flags) -> anyhow::Result<()> {
    let (consumer, place_orders) = (app.consumer_on(brokers)?, PlaceOrders(app.place_order()));
    app.run_with::<DB, _, _>(consumer, place_orders, |pool| PlaceOrdersOn(place_orders, pool)).await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    log_to_stderr();
    match flags.app.engine()? {
        Engine::Postgres => run::<Postgres>(flags).await,
        Engine::MySql => run::<MySql>(flags).await,
        Engine::Sqlite => run::<Sqlite>(flags).await,
    }
}
