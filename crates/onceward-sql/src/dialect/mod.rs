//! What differs between databases: their SQL, and what their error codes mean.
//!
//! Every statement takes at most one parameter, a JSON array, and gives [`Row`]s. So one prepared
//! statement serves any batch size, and the code above needs no bounds on sqlx's encodings.

#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::time::Duration;

use sqlx::error::DatabaseError;

/// A database that Onceward has SQL for: `sqlx::Postgres` or `sqlx::Sqlite`.
pub trait Database: Dialect {}

impl<DB: Dialect> Database for DB {}

/// A key, a text and a number, whose meanings each statement gives.
pub(crate) type Row = (String, Option<String>, i64);

pub trait Dialect: Driver {
    const SQL: Statements;
    /// Whether the whole database has one write lock.
    const HAS_ONE_WRITER: bool;

    /// Opens a handler's transaction, which gives up on a lock after `lock_timeout`.
    fn begin(lock_timeout: Duration, longest_step: Duration) -> String;

    fn trouble(error: &dyn DatabaseError) -> Option<Trouble>;

    /// Where the database is, without its password.
    fn address(options: &<Self::Connection as sqlx::Connection>::Options) -> String;
}

/// The errors that are no handler's fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Contended,
    Unavailable,
}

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

    /// Takes `[key, fingerprint, retention]`s, in key order. Gives the keys that it inserted, with
    /// 1 if there is a claim record.
    pub insert_inbox: &'static str,
    /// Takes keys. Gives those that have not expired, with their fingerprints.
    pub read_inbox: &'static str,
    /// Takes keys, and deletes those that have expired.
    pub expire_inbox: &'static str,
    pub delete_inbox: &'static str,
    /// Fails unless the transaction that `begin` opened is still whole.
    pub verify: &'static str,
    /// Whether `verify` is cheap enough, or needed, after each handler and not only at the end.
    pub verify_each: bool,

    /// Takes sorted keys, and locks a row for each. Gives its record, if any, and the time.
    pub lock_claims: &'static str,
    /// Takes `[key, record, expiry]`s.
    pub write_claims: &'static str,
    pub delete_claims: &'static str,

    /// Each deletes at most as many expired rows as the array's one number says.
    pub sweep: &'static [&'static str],
}

/// How long a statement's plan lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Kept,
    /// For lookups, where a plan made while the table was small would scan it once it is large.
    Fresh,
}

pub trait Driver: sqlx::Database {
    fn script(
        conn: &mut Self::Connection,
        sql: &'static str,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn rows(
        conn: &mut Self::Connection,
        sql: &'static str,
        json: Option<String>,
        plan: Plan,
    ) -> impl Future<Output = sqlx::Result<Vec<Row>>> + Send;

    /// Returns how many rows changed.
    fn change(
        conn: &mut Self::Connection,
        sql: &'static str,
        json: String,
    ) -> impl Future<Output = sqlx::Result<u64>> + Send;
}

/// sqlx implements its traits for each driver's own types, so the same text is compiled for each.
macro_rules! driver {
    ($database:ty) => {
        impl super::Driver for $database {
            async fn script(conn: &mut Self::Connection, sql: &'static str) -> sqlx::Result<()> {
                sqlx::Executor::execute(conn, sql).await.map(drop)
            }

            async fn rows(
                conn: &mut Self::Connection,
                sql: &'static str,
                json: Option<String>,
                plan: super::Plan,
            ) -> sqlx::Result<Vec<super::Row>> {
                let query = sqlx::query_as(sql).persistent(plan == super::Plan::Kept);
                json.into_iter().fold(query, |query, json| query.bind(json)).fetch_all(conn).await
            }

            async fn change(
                conn: &mut Self::Connection,
                sql: &'static str,
                json: String,
            ) -> sqlx::Result<u64> {
                let query = sqlx::query(sql).persistent(false).bind(json);
                Ok(query.execute(conn).await?.rows_affected())
            }
        }
    };
}
use driver;

/// A statement's parameter.
pub(crate) fn array<T: serde::Serialize>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().collect();
    serde_json::to_string(&items).expect("strings, numbers and tuples of them always serialize")
}
