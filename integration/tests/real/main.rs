//! Everything that needs real servers. `make test` starts them.
#![expect(clippy::unit_arg, reason = "`Ok(step())` keeps a one-step handler on one line")]

mod conformance;
mod cross_broker;
mod guards;
mod kafka;
mod kafka_transactions;
mod outbox;
mod processes;
mod producers;
mod rabbitmq;
mod redis_kinds;
mod redis_store;
mod rig;
mod rocketmq;
mod sql;
