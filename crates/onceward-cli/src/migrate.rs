//! `onceward migrate`: creates the tables, or prints their SQL.

use anyhow::Result;
use onceward::SqlStore;
use serde_json::json;

use crate::output::Report;
use crate::servers::{Engine, Servers, on_engine, sql_store};

#[derive(clap::Args)]
pub(crate) struct Command {
    /// Print the SQL of every migration and connect to nothing [default: the engine of --database]
    #[arg(long, value_name = "ENGINE")]
    print: Option<Option<Engine>>,
}

impl Command {
    pub(crate) async fn run(self, servers: &Servers) -> Result<Report> {
        if let Some(engine) = self.print {
            let engine = engine.map_or_else(|| servers.database().map(|(engine, _)| engine), Ok)?;
            return Ok(Report::of_own_text(
                "sql",
                on_engine!(engine, DB => SqlStore::<DB>::migrations().join("\n")),
            ));
        }
        let (engine, url) = servers.database()?;
        // This is the one command that may create a SQLite file.
        let url = match engine {
            Engine::Sqlite if !url.contains('?') => format!("{url}?mode=rwc"),
            _ => url.to_owned(),
        };
        let applied = on_engine!(engine, DB => {
            let store = sql_store::<DB>(&url)?;
            let missing = store.missing_migrations().await?;
            store.migrate().await?;
            missing
        });
        Ok(Report::new(json!({"applied": applied}))
            .lines([format!("The tables are up to date. Migrations applied: {applied}")]))
    }
}
