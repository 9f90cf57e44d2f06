//! `onceward doctor`: finds the settings that would lose or repeat messages.

mod management;
mod queues;

use anyhow::Result;
use onceward::{NatsSource, RabbitSource, RocketMqSource, SqsSource};
use onceward_core::admin::Risk;
use serde_json::{Value, json};

use crate::output::{Exit, Report, usage};
use crate::servers::{Servers, on_engine, sql_store};

#[derive(clap::Args)]
pub(crate) struct Command {
    /// The address of RabbitMQ's management API; without a user it takes that of --amqp
    #[arg(long, env = "ONCEWARD_AMQP_MANAGEMENT", hide_env_values = true, value_name = "URL")]
    amqp_management: Option<String>,
    /// Check only this Kafka topic [default: all that the group has offsets in]
    #[arg(long, value_name = "T")]
    topic: Vec<String>,
    /// Check only this RabbitMQ queue [default: all of the virtual host]
    #[arg(long, value_name = "Q")]
    queue: Vec<String>,
    /// The NATS stream
    #[arg(long, value_name = "S")]
    stream: Option<String>,
    /// The RabbitMQ dead-letter queue, if the consumer names its own
    #[arg(long, value_name = "NAME")]
    dead_letters: Option<String>,
}

enum Outcome {
    Checked(Vec<Risk>),
    /// With what it takes.
    NotChecked(&'static str),
}

impl Command {
    pub(crate) async fn run(self, servers: &Servers) -> Result<Report> {
        let mut checks = Vec::new();
        if let Some(address) = &servers.kafka {
            checks.push(("kafka", "committed offsets", self.kafka(servers, address).await));
        }
        if servers.amqp.is_some() || self.amqp_management.is_some() {
            let queues = self.rabbitmq(servers).await;
            let is_reached = queues.is_ok();
            checks.push(("rabbitmq", "delivery limits and policies", queues));
            if let Some(url) = servers.amqp.as_ref().filter(|_| is_reached) {
                checks.push(("rabbitmq", "the user's rights", self.rights(servers, url).await));
            }
        }
        if let Some(address) = &servers.rocketmq {
            checks.push((
                "rocketmq",
                "the consumer's own topics",
                rocketmq(servers, address).await,
            ));
        }
        if let Some(url) = &servers.nats {
            checks.push(("nats", "retention and delivery limits", self.nats(servers, url).await));
        }
        if let Some(url) = &servers.sqs {
            checks.push(("sqs", "retention and redrive policies", sqs(servers, url).await));
        }
        if let Some(url) = &servers.redis {
            checks.push(("redis", "eviction and persistence", redis(servers, url).await));
        }
        if servers.database.is_some() {
            checks.push(("database", "migrations", database(servers).await));
        }
        if checks.is_empty() {
            return Err(usage(
                "name what to check: --kafka, --amqp, --rocketmq, --nats, --sqs, --redis or --database",
            ));
        }

        let (mut shown, mut lines, mut worst) = (Vec::<Value>::new(), Vec::new(), Exit::Done);
        for (server, check, outcome) in checks {
            let findings = match outcome {
                Ok(Outcome::Checked(risks)) if risks.is_empty() => {
                    vec![("ok", None, None, Exit::Done)]
                }
                Ok(Outcome::Checked(risks)) => {
                    Vec::from_iter(risks.into_iter().map(|Risk { problem, fix }| {
                        ("risk", Some(problem), Some(fix), Exit::Finding)
                    }))
                }
                Ok(Outcome::NotChecked(fix)) => {
                    vec![("not checked", None, Some(fix.to_owned()), Exit::Done)]
                }
                Err(error) => vec![("failed", Some(format!("{error:#}")), None, Exit::of(&error))],
            };
            for (result, problem, fix, exit) in findings {
                shown.push(json!({"server": server, "check": check, "result": result, "problem": problem, "fix": fix}));
                lines
                    .push(format!("{result:<13}{server}: {}", problem.as_deref().unwrap_or(check)));
                lines.extend(fix.map(|fix| format!("{:<13}fix: {fix}", "")));
                worst = worst.max(exit);
            }
        }
        Ok(Report::new(json!({"checks": shown})).lines(lines).exit(worst))
    }

    async fn kafka(&self, servers: &Servers, address: &str) -> Result<Outcome> {
        let source = self
            .topic
            .iter()
            .fold(servers.kafka_source(address)?, |source, topic| source.topic(topic));
        let risks = source.risks(servers.name.as_deref()).await?;
        Ok(if servers.name.is_some() {
            Outcome::Checked(risks)
        } else {
            Outcome::NotChecked("give the group with --name")
        })
    }

    async fn rabbitmq(&self, servers: &Servers) -> Result<Outcome> {
        if let Some(url) = &servers.amqp {
            servers.rabbit_source(url)?.reach().await?;
        }
        let Some(management) = &self.amqp_management else {
            return Ok(Outcome::NotChecked("AMQP cannot show them; give --amqp-management URL"));
        };
        let host = tokio::task::block_in_place(|| management::fetch(servers, management))?;
        let own = servers.name.as_ref().map(|name| {
            let letters = self.dead_letters.clone().unwrap_or_else(|| format!("{name}.dlq"));
            [letters, format!("{name}.replayed")]
        });
        // The check of the rights reports those that are named.
        let with_streams = self.queue.is_empty() || servers.amqp.is_none();
        let scope = queues::Scope { named: &self.queue, own, with_streams };
        scope.risks(&host).map(Outcome::Checked)
    }

    async fn nats(&self, servers: &Servers, url: &str) -> Result<Outcome> {
        let source =
            self.stream.iter().fold(NatsSource::new(servers.nats_server(url)?), NatsSource::stream);
        let risks = source.risks(servers.name.as_deref()).await?;
        Ok(if risks.is_empty() && (servers.name.is_none() || self.stream.is_none()) {
            Outcome::NotChecked("to check them all, give the consumer with --name and its --stream")
        } else {
            Outcome::Checked(risks)
        })
    }

    async fn rights(&self, servers: &Servers, url: &str) -> Result<Outcome> {
        let source = self.queue.iter().fold(servers.rabbit_source(url)?, RabbitSource::queue);
        let source = self.dead_letters.iter().fold(source, RabbitSource::dead_letter_queue);
        let risks = source.risks(servers.name.as_deref()).await?;
        Ok(if risks.is_empty() && (servers.name.is_none() || self.queue.is_empty()) {
            Outcome::NotChecked("to check them all, give the consumer with --name and its --queue")
        } else {
            Outcome::Checked(risks)
        })
    }
}

async fn rocketmq(servers: &Servers, address: &str) -> Result<Outcome> {
    let Some(name) = &servers.name else {
        return Ok(Outcome::NotChecked("give the consumer with --name"));
    };
    RocketMqSource::new(servers.rocketmq_proxy(address)?).reach(name).await?;
    Ok(Outcome::Checked(Vec::new()))
}

async fn sqs(servers: &Servers, url: &str) -> Result<Outcome> {
    let risks = SqsSource::new(url).risks(servers.name.as_deref()).await?;
    Ok(if risks.is_empty() && servers.name.is_none() {
        Outcome::NotChecked("to check them all, give the consumer with --name")
    } else {
        Outcome::Checked(risks)
    })
}

async fn redis(servers: &Servers, url: &str) -> Result<Outcome> {
    Ok(Outcome::Checked(servers.redis_store(url)?.risks().await?))
}

async fn database(servers: &Servers) -> Result<Outcome> {
    let (engine, url) = servers.database()?;
    let (missing, can_start, has_room) = on_engine!(engine, DB => {
        let store = sql_store::<DB>(url)?;
        (store.missing_migrations().await?, store.has_required_tables().await?, store.has_waiting_room().await?)
    });
    let lack = if can_start { "has no waiting room" } else { "cannot start" };
    let risk = Risk::new(
        format!(
            "migrations are missing ({missing}), so a consumer that may not create tables {lack}"
        ),
        "run `onceward migrate`, or apply what `onceward migrate --print` gives",
    );
    Ok(Outcome::Checked(Vec::from_iter((!has_room).then_some(risk))))
}
