//! Everything that needs real servers. `make test` starts them.

mod conformance;
mod cross_broker;
mod kafka;
mod processes;
mod rabbitmq;
mod redis_store;
mod rig;
mod sql;
