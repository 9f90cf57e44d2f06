use std::time::Duration;

use sqlx::Postgres;
use sqlx::error::DatabaseError;
use sqlx::postgres::PgConnectOptions;

use super::{Dialect, Statements, Trouble};

super::driver!(Postgres);

impl Dialect for Postgres {
    const HAS_ONE_WRITER: bool = false;
    const SQL: Statements = Statements {
        migrations: &[include_str!("../../migrations/postgres/0001_inbox.sql")],
        find_history: "SELECT '', NULL::text, 0::bigint FROM pg_catalog.pg_class
            WHERE relname = 'onceward_migrations' AND pg_catalog.pg_table_is_visible(oid)",
        read_version: "SELECT '', NULL::text, coalesce(max(version), 0)::bigint FROM onceward_migrations",
        // The lock's number spells "onceward" in ASCII.
        begin_migration: "BEGIN ISOLATION LEVEL READ COMMITTED;
            SELECT pg_advisory_xact_lock(x'6f6e636577617264'::bigint)",
        begin: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'",

        insert_inbox: "INSERT INTO onceward_inbox AS inbox (dedup_key, fingerprint, expires_at)
            SELECT entry->>0, entry->>1, now() + (entry->>2)::bigint * interval '1 millisecond'
            FROM jsonb_array_elements($1::jsonb) AS entry
            ON CONFLICT (dedup_key) DO NOTHING
            RETURNING dedup_key, NULL::text,
                (SELECT count(*) FROM onceward_claims WHERE dedup_key = inbox.dedup_key)",
        read_inbox: "SELECT dedup_key, fingerprint, 0::bigint FROM onceward_inbox
            WHERE dedup_key = ANY(ARRAY(SELECT jsonb_array_elements_text($1::jsonb))) AND expires_at > now()",
        expire_inbox: "DELETE FROM onceward_inbox
            WHERE dedup_key = ANY(ARRAY(SELECT jsonb_array_elements_text($1::jsonb))) AND expires_at <= now()",
        delete_inbox: "DELETE FROM onceward_inbox
            WHERE dedup_key = ANY(ARRAY(SELECT jsonb_array_elements_text($1::jsonb)))",
        // It fails in an aborted transaction, where COMMIT would roll back and report success, and
        // divides by zero in any transaction but ours.
        verify: "SELECT 1 / (current_setting('onceward.open') = 'on')::integer",
        verify_each: false,

        lock_claims: "INSERT INTO onceward_claims (dedup_key, expires_at)
            SELECT jsonb_array_elements_text($1::jsonb), now()
            ON CONFLICT (dedup_key) DO UPDATE SET record = onceward_claims.record
            RETURNING dedup_key, record, (extract(epoch FROM clock_timestamp()) * 1000)::bigint",
        write_claims: "INSERT INTO onceward_claims (dedup_key, record, expires_at)
            SELECT entry->>0, entry->>1, to_timestamp((entry->>2)::bigint / 1000.0)
            FROM jsonb_array_elements($1::jsonb) AS entry
            ON CONFLICT (dedup_key) DO UPDATE SET record = excluded.record, expires_at = excluded.expires_at",
        delete_claims: "DELETE FROM onceward_claims
            WHERE dedup_key = ANY(ARRAY(SELECT jsonb_array_elements_text($1::jsonb)))",

        sweep: &[
            "DELETE FROM onceward_inbox WHERE dedup_key = ANY(ARRAY(
                SELECT dedup_key FROM onceward_inbox WHERE expires_at <= now()
                ORDER BY expires_at LIMIT ($1::jsonb->>0)::integer FOR UPDATE SKIP LOCKED))",
            "DELETE FROM onceward_claims WHERE dedup_key = ANY(ARRAY(
                SELECT dedup_key FROM onceward_claims WHERE expires_at <= now()
                ORDER BY expires_at LIMIT ($1::jsonb->>0)::integer FOR UPDATE SKIP LOCKED))",
        ],
    };

    fn begin(lock_timeout: Duration, longest_step: Duration) -> String {
        // Zero would mean no limit.
        let millis = |span: Duration| span.as_millis().clamp(1, i32::MAX as u128);
        let (lock, step) = (millis(lock_timeout), millis(longest_step));
        format!(
            "BEGIN; SET LOCAL onceward.open = 'on'; SET LOCAL lock_timeout = {lock}; \
             SET LOCAL statement_timeout = {step}; SET LOCAL idle_in_transaction_session_timeout = {step}"
        )
    }

    fn trouble(error: &dyn DatabaseError) -> Option<Trouble> {
        match &*error.code()? {
            // Lock time-out, deadlock, serialization failure.
            "55P03" | "40P01" | "40001" => Some(Trouble::Contended),
            // Read-only, idle too long, disk full, I/O error.
            "25006" | "25P03" | "53100" | "58030" => Some(Trouble::Unavailable),
            // The connection failed, or the server is shutting down.
            code if code.starts_with("080") || code.starts_with("57P") => {
                Some(Trouble::Unavailable)
            }
            _ => None,
        }
    }

    fn address(options: &PgConnectOptions) -> String {
        let (user, host, port) = (options.get_username(), options.get_host(), options.get_port());
        // A password with an unescaped `/` ends up in the database's name.
        let database = options.get_database().unwrap_or_default();
        if database.contains('@') {
            return "a malformed URL".to_owned();
        }
        format!("postgres://{user}@{host}:{port}/{database}")
    }
}
