//! The transactional inbox, on the service's own sqlx pool.
//!
//! Turn on the feature for your database: `postgres` or `sqlite`.
#![cfg_attr(not(any(feature = "postgres", feature = "sqlite")), allow(unused))]

mod claims;
mod dialect;
mod inbox;
mod migrate;
mod tx;

pub use sqlx;

pub use crate::dialect::Database;
pub use crate::inbox::Inbox;
pub use crate::tx::Tx;
