//! Runs a consumer with its log, and with metrics and health if they are asked for.

use anyhow::Context;
use onceward::{Consumer, http};
use tokio::net::TcpListener;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// How the app is watched.
#[derive(clap::Args)]
pub struct Monitor {
    /// Serve /metrics, /healthz, /readyz and /status at this address
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
}

impl Monitor {
    /// Starts to serve, if there is an address. Call it before the consumer runs.
    pub async fn watch(&self, consumer: &Consumer) -> anyhow::Result<()> {
        let Some(address) = &self.listen else { return Ok(()) };
        let listener = TcpListener::bind(address).await;
        let listener = listener
            .with_context(|| format!("cannot listen on {address:?}; give a free HOST:PORT"))?;
        tracing::info!(address = %listener.local_addr()?, "listening");
        let routes = http::metrics()?.merge(http::status([consumer.handle()]));
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(())
    }
}

/// Writes the consumer's log to standard error.
pub fn log_to_stderr() {
    // lapin logs as errors what the source expects and handles, such as a queue to be created.
    let filter = Targets::new()
        .with_default(LevelFilter::INFO)
        .with_target("lapin", LevelFilter::OFF)
        // Each message's span is for a trace exporter. A log would format it and throw it away.
        .with_target("onceward_core::telemetry::trace", LevelFilter::OFF);
    tracing_subscriber::fmt().with_writer(std::io::stderr).finish().with(filter).init();
}
