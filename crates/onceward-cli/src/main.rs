//! The `onceward` command.

mod dlq;
mod doctor;
mod ids;
mod key;
mod migrate;
mod outbox;
mod output;
mod pause;
mod publish;
mod relay;
mod running;
mod serve;
mod servers;
mod stores;
mod waiting;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

use crate::output::{Exit, Report};
use crate::servers::Servers;

/// Messages are allocated on one thread and freed on another, which the system's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXIT_CODES: &str = "\
Exit codes:
  0    Done
  1    Not found, could not be changed, or `doctor` found a risk
  2    A flag or the input is wrong
  3    A server failed, or refused the connection
  130  Interrupted";

/// Give any service one effect per message, look up keys, replay dead letters and check a deployment
#[derive(Parser)]
#[command(name = "onceward", version, after_help = EXIT_CODES)]
struct Flags {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON document instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    servers: Servers,
}

#[derive(Subcommand)]
enum Command {
    /// Consume, and POST each message to a service once
    Serve(Box<serve::Command>),
    /// Publish the rows that services insert into onceward_outgoing; needs --database and a broker
    Relay(relay::Command),
    /// See or settle what the store remembers; needs --name, and --redis or --database
    #[command(subcommand)]
    Key(key::Command),
    /// See or replay parked messages; needs --name and a broker
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// See, retry or park the messages that wait in the database; needs --name and --database
    #[command(subcommand)]
    Waiting(waiting::Command),
    /// Stop all of a consumer's processes from starting messages; needs --name, and --redis or --database
    Pause(pause::Command),
    /// End a pause
    Resume(pause::Command),
    /// See, retry or skip the messages that a relay could not send; needs --database
    #[command(subcommand)]
    Outbox(outbox::Command),
    /// Send each line of a JSON Lines file as a message
    Publish(publish::Command),
    /// Report the settings that would lose or repeat messages
    Doctor(doctor::Command),
    /// Create or upgrade the tables in --database
    Migrate(migrate::Command),
    /// Print a shell's completion script
    Completions { shell: Shell },
}

impl Command {
    async fn run(self, servers: &Servers) -> anyhow::Result<Report> {
        match self {
            Self::Serve(command) => command.run(servers).await,
            Self::Relay(command) => command.run(servers).await,
            Self::Key(command) => command.run(servers).await,
            Self::Dlq(command) => command.run(servers).await,
            Self::Waiting(command) => command.run(servers).await,
            Self::Pause(command) => command.run(servers, true).await,
            Self::Resume(command) => command.run(servers, false).await,
            Self::Outbox(command) => command.run(servers).await,
            Self::Publish(command) => command.run(servers).await,
            Self::Doctor(command) => command.run(servers).await,
            Self::Migrate(command) => command.run(servers).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Flags::command(), "onceward", &mut script);
                Ok(Report::of_own_text("script", String::from_utf8(script)?))
            }
        }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let matches = Flags::command().get_matches();
    let Flags { command, json, servers } =
        Flags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let exit = match command.run(&servers.preferring_typed(&matches)).await {
        Ok(report) => report.print(json),
        Err(error) => Exit::with_error(&error, json),
    };
    ExitCode::from(exit as u8)
}
