//! What differs between databases: their SQL, and what their error codes mean.
//!
//! Nearly every statement takes at most one parameter, a JSON array, and gives [`Row`]s. So one prepared
//! statement serves any batch size, and the code above needs no bounds on sqlx's encodings.

#[macro_use]
mod driver;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::Duration;

use sqlx::error::DatabaseError;

use self::driver::Driver;
pub(crate) use self::driver::{Plan, array, run_steps};

/// A database that Onceward has SQL for: `sqlx::Postgres`, `sqlx::MySql` (also for MariaDB) or `sqlx::Sqlite`.
pub trait Database: Dialect {}

impl<DB: Dialect> Database for DB {}

/// A key, a text and a number, whose meanings each statement gives.
pub(crate) type Row = (String, Option<String>, i64);

pub trait Dialect: Driver {
    const SQL: Statements;
    /// Whether the whole database has one write lock.
    const HAS_ONE_WRITER: bool;
    /// Whether a prepared statement keeps its plan as its tables grow.
    const CACHES_PLANS: bool = false;

    /// Opens a handler's transaction, which gives up on a lock after `lock_timeout`.
    fn begin(lock_timeout: Duration, longest_step: Duration) -> String;

    fn trouble(error: &dyn DatabaseError) -> Option<Trouble>;

    /// Whether the error is a violation of the unique constraint with this name.
    fn violates(error: &dyn DatabaseError, constraint: &str) -> bool;

    /// Calls `wake` whenever an outbox row commits, if the database can tell.
    fn listen(
        pool: &sqlx::Pool<Self>,
        wake: impl Fn() + Send,
    ) -> impl Future<Output = sqlx::Result<()>> + Send {
        drop((pool.clone(), wake));
        std::future::pending()
    }

    /// Where the database is, without its password.
    fn address(options: &<Self::Connection as sqlx::Connection>::Options) -> String;
}

/// The errors that are no handler's fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Contended,
    Unavailable,
}

/// A statement that gives rows, after one that takes the same parameter where there is no `RETURNING`.
pub(crate) type Steps = (Option<&'static str>, &'static str);

/// Position, lane, destination, headers, message id, key and body.
pub(crate) type OutboxRow =
    (i64, String, String, String, Vec<u8>, Option<Vec<u8>>, Option<Vec<u8>>);

pub struct Statements {
    /// In order. Each records itself in `onceward_migrations`.
    pub migrations: &'static [&'static str],
    /// Gives a row if `onceward_migrations` exists.
    pub find_history: &'static str,
    /// Gives the latest version as its number.
    pub read_version: &'static str,
    /// Opens a transaction that keeps other migrators out.
    pub begin_migration: &'static str,
    /// Opens a transaction of our own.
    pub begin: &'static str,
    /// Undoes what a handler's transaction has set for the whole session.
    pub restore: Option<&'static str>,

    /// Takes `[key, fingerprint, retention]`s, in key order. Gives the keys that it inserted, with
    /// 1 if there is a claim record.
    pub insert_inbox: Steps,
    /// Takes keys. Gives those that have not expired, with their fingerprints.
    pub read_inbox: &'static str,
    /// Takes keys, and deletes those that have expired.
    pub expire_inbox: &'static str,
    pub delete_inbox: &'static str,
    /// Fails unless the transaction that `begin` opened is still whole.
    pub verify: &'static str,
    /// Whether `verify` is cheap enough, or needed, after each handler and not only at the end.
    pub verify_each: bool,
    /// Both in one round trip. It leaves an empty transaction open, as the driver expects.
    pub verify_and_commit: Option<&'static str>,

    /// Takes sorted keys, and locks a row for each. Gives its record, if any, and the time.
    pub lock_claims: Steps,
    /// Takes `[key, record, expiry]`s.
    pub write_claims: &'static str,
    pub delete_claims: &'static str,

    /// Each locks and gives at most 500 expired keys, passing over rows that are locked already.
    pub expired_inbox: &'static str,
    pub expired_claims: &'static str,

    /// Each takes the first and last key of a range, and gives its first 500 rows that have not expired:
    /// the inbox with fingerprint and expiry, and the claims with their record and the time.
    pub list_inbox: &'static str,
    pub list_claims: &'static str,

    /// Takes the columns of an [`OutboxRow`] but its position, after the outbox's name.
    pub enqueue: &'static str,
    /// Takes an outbox's name, and the lanes and destinations to pass over. Gives the oldest 1,000 rows.
    pub read_outbox: &'static str,
    /// Takes positions.
    pub delete_outbox: &'static str,
    /// Takes the array of an outbox's name. Gives its number of rows.
    pub count_outbox: &'static str,

    /// What statements about the user's own tables are written with.
    pub quote: char,
    pub placeholder: &'static str,
    pub text_type: &'static str,
}

#[cfg(any(feature = "mysql", feature = "postgres"))]
fn address(scheme: &str, user: &str, host: &str, port: u16, database: Option<&str>) -> String {
    match database.unwrap_or_default() {
        // A password with an unescaped `/` ends up here.
        name if name.contains('@') => "a malformed URL".to_owned(),
        name => format!("{scheme}://{user}@{host}:{port}/{name}"),
    }
}
