//! Finds quorum queues that drop messages, through RabbitMQ's management API.

use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use onceward::redact_url;
use onceward_core::admin::Risk;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;
use ureq::Agent;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use url::Url;

use crate::output::usage;
use crate::servers::Servers;

/// Since RabbitMQ 4.
const DEFAULT_LIMIT: i64 = 20;
const MAX_ANSWER_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
struct Queue {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    arguments: Value,
    #[serde(default)]
    effective_policy_definition: Value,
}

impl Queue {
    /// As the argument has it, and as the policy has.
    fn setting(&self, name: &str) -> [&Value; 2] {
        [&self.arguments[format!("x-{name}")], &self.effective_policy_definition[name]]
    }

    fn risk(&self) -> Option<Risk> {
        let limits = self.setting("delivery-limit").map(Value::as_i64);
        // A negative limit is none, and the stricter of the two counts.
        let limit = match limits {
            [None, None] => DEFAULT_LIMIT,
            _ => limits.into_iter().flatten().filter(|limit| *limit >= 0).min()?,
        };
        let has_exchange =
            self.setting("dead-letter-exchange").iter().any(|exchange| exchange.is_string());
        (self.kind == "quorum" && !has_exchange).then(|| {
            Risk::new(
                format!(
                    "the quorum queue {:?} has a delivery limit of {limit} and no dead-letter exchange, so it drops \
                     a message that crashes or restarts return more often",
                    self.name
                ),
                "give it a policy with `dead-letter-exchange`, or set its `delivery-limit` to -1",
            )
        })
    }
}

/// Among the named queues, or else all of the virtual host of `--amqp`.
pub(super) fn risks(servers: &Servers, management: &str, named: &[String]) -> Result<Vec<Risk>> {
    let queues = fetch(servers, management)
        .with_context(|| format!("cannot read the queues from {}", redact_url(management)))?;
    if let Some(missing) = named.iter().find(|name| queues.iter().all(|queue| queue.name != **name))
    {
        return Err(usage(format!("there is no queue {missing:?}; check --queue")));
    }
    Ok(queues
        .iter()
        .filter(|queue| named.is_empty() || named.contains(&queue.name))
        .filter_map(Queue::risk)
        .collect())
}

fn fetch(servers: &Servers, management: &str) -> Result<Vec<Queue>> {
    let is_plain_http = |url: &Url| {
        url.scheme().starts_with("http") && !url[url::Position::BeforePath..].contains('@')
    };
    let url = Url::parse(management).ok().filter(is_plain_http);
    let mut url =
        url.ok_or_else(|| usage("write --amqp-management as http://user:password@host:15672"))?;
    let amqp = servers.amqp.as_deref().and_then(|amqp| Url::parse(amqp).ok());
    let login =
        [Some(&url), amqp.as_ref()].into_iter().flatten().find(|url| !url.username().is_empty());
    let login = login.map_or("guest:guest".to_owned(), |url| {
        format!("{}:{}", url.username(), url.password().unwrap_or_default())
    });
    let virtual_host = amqp
        .as_ref()
        .map(|amqp| amqp.path().trim_start_matches('/'))
        .filter(|host| !host.is_empty());
    let base = url.path().trim_end_matches('/').trim_end_matches("/api");
    url.set_path(&format!("{base}/api/queues/{}", virtual_host.unwrap_or("%2F")));
    // Kept out of the client's errors. An HTTP URL can always do without them.
    let _ = (url.set_username(""), url.set_password(None));

    // Fails only if one is installed.
    #[allow(deprecated, reason = "ring is what the other clients are built with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut tls = TlsConfig::builder();
    if let Some(pem) = servers.ca(url.scheme() == "https")? {
        let certificates = parse_pem(&pem).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        tls = tls.root_certs(RootCerts::from(certificates));
    }
    // Reached as the broker itself is: directly.
    let config = Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .timeout_global(Some(Duration::from_secs(30)));
    let request = Agent::from(config.tls_config(tls.build()).build()).get(url.as_str());
    let login = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login)));
    match request.header("authorization", format!("Basic {login}")).call() {
        Err(ureq::Error::StatusCode(401)) => anyhow::bail!("it refused the user or the password"),
        answer => Ok(answer?.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_json()?),
    }
}
