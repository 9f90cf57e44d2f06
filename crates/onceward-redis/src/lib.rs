//! A dedup store on Redis 7 or later, for the leased guarantee.

mod format;
mod server;
mod store;

pub use crate::store::RedisStore;
