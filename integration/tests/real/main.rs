//! Everything that needs real servers. `make test` starts them.
#![expect(clippy::unit_arg, reason = "`Ok(step())` keeps a one-step handler on one line")]

// First by name, since it restarts the brokers, which takes longer with every topic.
mod apps;
mod billing;
mod command;
mod common;
mod compressed;
mod conformance;
mod cross_broker;
mod dead_letters;
mod doctor;
mod formats;
mod guards;
mod kafka;
mod kafka_transactions;
mod keys;
mod lending;
mod manual;
mod migrating;
mod monitoring;
mod nats;
mod outbox;
mod producers;
mod publish;
mod rabbitmq;
mod real_runs;
mod redis_kinds;
mod redis_store;
mod rig;
mod rocketmq;
mod schemas;
mod security;
mod sidecar;
mod sql;
mod sqs;
mod stored_results;
mod traces;
mod waiting;
