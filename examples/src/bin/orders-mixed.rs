//! Applies each order once, whichever brokers it comes through.

use clap::Parser;
use onceward_examples::app::{App, Brokers};

/// Applies each order once, whichever brokers it comes through
#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    brokers: Brokers,
    #[command(flatten)]
    app: App,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Flags { brokers, app } = Flags::parse();
    app.run(app.consumer_on(brokers)?).await
}
