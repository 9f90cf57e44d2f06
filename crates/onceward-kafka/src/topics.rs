//! Checks the user's topics at start-up, and creates the consumer's own. These calls block.

use std::time::{Duration, Instant};

use onceward_core::Error;
use onceward_core::admin::Risk;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::metadata::Metadata;
use tokio::runtime::Handle;

use crate::options::{ClientLog, LARGEST_RECORD, Options};

pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(10);
/// The brokers of a cluster learn of a new topic one by one, so a topic is missing only after this long.
const PROPAGATION: Duration = Duration::from_secs(2);
const BROKER_DEFAULT: i32 = -1;
const REPLICAS: i32 = 3;
/// Limits on a record's size, to try in turn. Hosted services allow less than a broker does.
const RECORD_LIMITS: [Option<&str>; 3] = [Some(LARGEST_RECORD), Some("8388608"), None];

pub(crate) fn check_name(topic: &str) -> Result<(), Error> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=249).contains(&topic.len()) && topic.bytes().all(is_legal) {
        return Ok(());
    }
    Err(Error::config(format!(
        "{topic:?} cannot be a Kafka topic; use up to 249 letters, digits, dots, hyphens and underscores"
    )))
}

/// Runs blocking calls off the runtime's threads.
pub(crate) async fn with_topics<R: Send + 'static>(
    options: &Options,
    ask: impl FnOnce(&Topics<'_>) -> Result<R, Error> + Send + 'static,
) -> Result<R, Error> {
    options.check()?;
    let own = options.clone();
    let answer = tokio::task::spawn_blocking(move || ask(&Topics::new(&own)?)).await;
    answer.map_err(|error| options.error("lost its thread", error))?
}

pub(crate) struct Topics<'a> {
    options: &'a Options,
    client: BaseConsumer<ClientLog>,
}

impl<'a> Topics<'a> {
    pub(crate) fn new(options: &'a Options) -> Result<Self, Error> {
        let client = options.outside_group().create_with_context(ClientLog::default());
        Ok(Self { options, client: client.map_err(|error| options.creation_error(error))? })
    }

    /// The answer does not matter, only that one comes.
    pub(crate) fn reach(&self) -> Result<(), Error> {
        self.metadata(Some("__consumer_offsets")).map(drop)
    }

    pub(crate) fn require(&self, topic: &str) -> Result<(), Error> {
        if appears_within(PROPAGATION, || self.exists(topic))? {
            return Ok(());
        }
        Err(self
            .options
            .error(&format!("has no topic {topic:?}"), "create it, or correct the name"))
    }

    /// A topic that exists is used as it is.
    pub(crate) fn create_if_missing(&self, topic: &str, keeps_for_ever: bool) -> Result<(), Error> {
        if self.exists(topic)? {
            return Ok(());
        }
        let failed = |cause: String| {
            self.options.error(
                &format!("cannot create the topic {topic:?} (you can create it yourself)"),
                cause,
            )
        };
        let admin = self.options.outside_group().create_with_context(ClientLog::default());
        let admin: AdminClient<_> = admin.map_err(|error| self.options.creation_error(error))?;
        Handle::current().block_on(self.create(&admin, topic, keeps_for_ever)).map_err(failed)?;
        // A consumer that subscribes before the brokers know of a topic looks again only minutes later.
        if !appears_within(START_TIMEOUT, || self.exists(topic))? {
            return Err(failed("it did not appear in time".to_owned()));
        }
        Ok(())
    }

    /// Asks for the most replicas and room first, and for less as the cluster refuses.
    async fn create(
        &self,
        admin: &AdminClient<ClientLog>,
        topic: &str,
        keeps_for_ever: bool,
    ) -> Result<(), String> {
        use RDKafkaErrorCode as Code;
        let within = AdminOptions::new().request_timeout(Some(START_TIMEOUT));
        let is_default_enough =
            self.default_replicas(admin, topic, &within).await >= Some(REPLICAS);
        let ours = (1..=REPLICAS).rev().filter(|_| !is_default_enough);
        let mut refusal = Code::InvalidReplicationFactor;
        for replicas in ours.chain([BROKER_DEFAULT]) {
            for limit in RECORD_LIMITS {
                let mut new =
                    NewTopic::new(topic, BROKER_DEFAULT, TopicReplication::Fixed(replicas))
                        .set("cleanup.policy", "delete");
                new.config.extend(limit.map(|limit| ("max.message.bytes", limit)));
                if keeps_for_ever {
                    new = new.set("retention.ms", "-1").set("retention.bytes", "-1");
                }
                let answer = admin.create_topics([&new], &within).await;
                refusal = match answer.map_err(|error| error.to_string())?.pop() {
                    Some(Ok(_) | Err((_, Code::TopicAlreadyExists))) | None => return Ok(()),
                    Some(Err((_, code))) => code,
                };
                match refusal {
                    Code::InvalidReplicationFactor => break,
                    Code::PolicyViolation | Code::InvalidConfig | Code::InvalidRequest => {}
                    _ => return Err(refusal.to_string()),
                }
            }
        }
        Err(refusal.to_string())
    }

    /// `None` if we may not read the brokers' settings.
    async fn default_replicas(
        &self,
        admin: &AdminClient<ClientLog>,
        topic: &str,
        within: &AdminOptions,
    ) -> Option<i32> {
        let broker =
            ResourceSpecifier::Broker(self.metadata(Some(topic)).ok()?.brokers().first()?.id());
        let settings = admin.describe_configs([&broker], within).await.ok()?.pop()?.ok()?;
        settings.get("default.replication.factor")?.value.as_ref()?.parse().ok()
    }

    /// The risk of a dead-letter topic that has one replica where it could have more.
    pub(crate) fn lone_replica(&self, topic: &str) -> Result<Option<Risk>, Error> {
        let metadata = self.metadata(Some(topic))?;
        let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
        let is_lone = partitions.any(|partition| partition.replicas().len() == 1);
        Ok((is_lone && metadata.brokers().len() > 1).then(|| {
            Risk::new(
                format!("the topic {topic:?} has one replica, so its dead letters are lost with one broker's disk"),
                "add replicas with `kafka-reassign-partitions.sh`",
            )
        }))
    }

    /// About one topic, or all.
    pub(crate) fn metadata(&self, topic: Option<&str>) -> Result<Metadata, Error> {
        self.client.fetch_metadata(topic, START_TIMEOUT).map_err(|error| {
            while self.client.poll(Duration::from_millis(10)).is_some() {}
            let cause = self.client.context().latest().unwrap_or_else(|| error.to_string());
            self.options.error("cannot be reached", cause)
        })
    }

    /// The first offset of a partition, and the one after its last.
    pub(crate) fn bounds(&self, topic: &str, partition: i32) -> Result<(i64, i64), Error> {
        let bounds = self.client.fetch_watermarks(topic, partition, START_TIMEOUT);
        bounds.map_err(|error| self.options.error(&format!("gave no offsets for {topic:?}"), error))
    }

    pub(crate) fn exists(&self, topic: &str) -> Result<bool, Error> {
        check_name(topic)?;
        let metadata = self.metadata(Some(topic))?;
        match metadata.topics().first().and_then(|topic| topic.error()).map(RDKafkaErrorCode::from)
        {
            None | Some(RDKafkaErrorCode::LeaderNotAvailable) => Ok(true),
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => Ok(false),
            Some(code) => Err(self.options.error(&format!("refuses the topic {topic:?}"), code)),
        }
    }
}

fn appears_within(
    limit: Duration,
    mut exists: impl FnMut() -> Result<bool, Error>,
) -> Result<bool, Error> {
    let deadline = Instant::now() + limit;
    while !exists()? {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_that_a_broker_does_not_know_yet_is_asked_for_again_up_to_the_limit() {
        for (limit, appears) in [(Duration::from_secs(600), true), (Duration::ZERO, false)] {
            let mut answers = [false, false, true].into_iter();
            assert_eq!(appears_within(limit, || Ok(answers.next().unwrap())).unwrap(), appears);
        }
    }
}
