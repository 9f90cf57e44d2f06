//! The inbox on real databases.

mod connections;
mod expiry;
mod pgbouncer;
mod sessions;
mod shared_rows;
mod transactions;

use onceward::store::{Admission, Entry, Fault, Terms, TransactionalStore};
use onceward::{Input, SqlStore};
use onceward_examples::books::open;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::postgres::PgPoolOptions;
use sqlx::{Executor, Pool, Postgres, SqlSafeStr};

use crate::common::*;

fn identified(consumer: ConsumerBuilder) -> ConsumerBuilder {
    consumer
        .id(Id::json("/messageId"))
        .lanes(Lanes::by(Id::json("/orderId")))
        .backoff(SECOND / 100, SECOND / 100)
}

/// Runs a handler over the orders 0 to 19, and returns the reasons and errors of what it parked.
async fn run<DB: onceward_examples::books::Books>(
    books: &Books,
    handler: impl TransactionalHandler<Message<Order>, Tx<DB>> + Clone,
) -> Vec<(Reason, String)> {
    run_on(open::<DB>(&books.url, 2).await.unwrap(), books, handler).await
}

async fn run_on<DB: onceward_examples::books::Books, I: Input<Payload = Order>>(
    pool: Pool<DB>,
    books: &Books,
    handler: impl TransactionalHandler<I, Tx<DB>> + Clone,
) -> Vec<(Reason, String)> {
    let harness = Harness::with_store(Inbox::new(pool), move |consumer, inbox| {
        identified(consumer).transactional(inbox, handler.clone())
    });
    orders(0..20).into_iter().for_each(|order| harness.deliver_envelope(order));
    harness.settled().await;
    books.tell(&History::new()).await;
    harness
        .dead_letters()
        .iter()
        .map(|letter| (letter.reason(), letter.error().to_owned()))
        .collect()
}

/// For what holds for a whole PostgreSQL database, which the other tests share.
pub(crate) async fn own_database() -> Books {
    let (name, (server, _)) = (fresh_name(), servers::POSTGRES.rsplit_once('/').unwrap());
    Books::on_postgres().await.execute(format!("CREATE DATABASE {name}")).await;
    Books::on_postgres_at(&format!("{server}/{name}?sslmode=disable")).await
}

#[tokio::test]
async fn a_kill_at_each_step_leaves_inbox_row_and_business_rows_together_or_not_at_all() {
    let _servers = servers::shared().await;
    for books in Books::on_each().await {
        let harness = on_pool!(&books.pool, pool => Harness::with_store(Inbox::new(pool.clone()), |consumer, inbox| {
            identified(consumer).transactional(inbox, PlaceOrder::default())
        }));
        let steps = [
            Step::BeforeClaim,
            Step::AfterClaim,
            Step::BeforeMark,
            Step::AfterMark,
            Step::BeforeSettle,
        ];
        for (number, step) in steps.into_iter().enumerate() {
            harness.crash_at(step);
            harness.deliver_envelope(orders([number]).remove(0));
            harness.settled().await;
            let rows =
                (books.rows().await, books.number("SELECT count(*) FROM onceward_inbox").await);
            assert_eq!(
                (harness.starts(), rows),
                (number + 2, (number as i64 + 1, number as i64 + 1)),
                "{step:?}"
            );
        }
        assert_eq!(books.number("SELECT count(*) FROM onceward_claims").await, 0);
    }
}

#[tokio::test]
async fn every_transaction_on_one_mysql_connection_admits_its_message() {
    let _servers = servers::shared().await;
    let books = Books::on_mysql().await;
    on_pool!(&books.pool, pool => SqlStore::new(pool.clone()).migrate().await.unwrap());
    // A connection's first transaction decides how its statements are prepared.
    for _ in 0..8 {
        let inbox = Inbox::new(open::<sqlx::MySql>(&books.url, 1).await.unwrap());
        for _ in 0..8 {
            let entries = [Entry::new(Key::new("test", "", b"m-0"), 60 * SECOND)];
            let (tx, admissions) = inbox.begin(&entries, Terms::new(60 * SECOND)).await.unwrap();
            assert_eq!(admissions, [Admission::New]);
            inbox.rollback(tx).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_serialization_failure_or_a_lost_connection_spends_no_attempt_even_through_anyhow() {
    let _servers = servers::shared().await;
    for sql in [
        "DO $$ BEGIN RAISE serialization_failure; END $$",
        "SELECT pg_terminate_backend(pg_backend_pid())",
    ] {
        let (books, calls) = (Books::on_postgres().await, Arc::new(AtomicUsize::new(0)));
        let handler = async move |order: Message<Order>, tx: &mut Tx<Postgres>| {
            assert_eq!(order.attempt(), 1);
            if order.id() == b"m-0" && calls.fetch_add(1, Ordering::Relaxed) < 4 {
                tx.conn().execute(sql).await.map_err(anyhow::Error::from)?;
            }
            PlaceOrder::default().handle(order, tx).await
        };
        assert_eq!((run(&books, handler).await, books.rows().await), (vec![], 20));
    }
}

#[tokio::test]
async fn a_time_out_during_begin_on_a_pool_of_one_leaves_no_open_transaction_behind() {
    let _servers = servers::shared().await;
    let (books, relay) = (Books::on_postgres().await, Relay::to(servers::POSTGRES).await);
    let pool = PgPoolOptions::new().max_connections(1).test_before_acquire(false);
    let pool = pool.connect_lazy(&relay.reroute(&books.url)).unwrap();
    let inbox = Inbox::new(pool.clone());
    inbox.open().await.unwrap();
    let entries = [Entry::new(Key::new("test", "", b"m-0"), 60 * SECOND)];
    let idle = "SELECT count(*) FROM pg_stat_activity
        WHERE application_name = current_setting('application_name') AND state LIKE 'idle in%'";

    eventually("the connection is back", async || pool.num_idle() == 1).await;
    relay.hold_replies(true);
    tokio::select! {
        _ = inbox.begin(&entries, Terms::new(60 * SECOND)) => panic!("no reply can have come"),
        () = eventually("BEGIN has arrived", async || books.number(idle).await == 1) => {}
    }
    relay.hold_replies(false);

    let (tx, _) = inbox.begin(&entries, Terms::new(60 * SECOND)).await.unwrap();
    inbox.commit(tx, &[], &[]).await.unwrap();
    assert_eq!(books.number("SELECT count(*) FROM onceward_inbox").await, 1);
    eventually("nothing is idle in a transaction", async || books.number(idle).await == 0).await;
}

#[tokio::test]
async fn a_locked_inbox_table_is_contention_and_leaves_no_statement_waiting() {
    let _servers = servers::shared().await;
    let books = Books::on_postgres().await;
    let pool = open::<Postgres>(&books.url, 2).await.unwrap();
    let inbox = Inbox::new(pool.clone());
    inbox.open().await.unwrap();
    let mut migration = pool.begin().await.unwrap();
    migration.execute("LOCK onceward_inbox").await.unwrap();
    let entries = [b"m-0", b"m-1"].map(|id| Entry::new(Key::new("test", "", id), 60 * SECOND));
    let begin = tokio::time::timeout(PATIENCE, inbox.begin(&entries, Terms::new(60 * SECOND)));
    assert!(matches!(begin.await, Ok(Err(Fault::Contended))));
}

#[tokio::test]
async fn a_read_only_database_means_no_handler_call() {
    let _servers = servers::shared().await;
    let (books, role) = (Books::on_postgres().await, fresh_name());
    books.execute(format!("CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'onceward'")).await;
    let pool = open::<Postgres>(&books.url.replacen("//postgres", &format!("//{role}"), 1), 2)
        .await
        .unwrap();
    let set_read_only = async |value| {
        books
            .execute(format!("ALTER ROLE {role} SET default_transaction_read_only = {value}"))
            .await;
        let sessions = format!("SELECT pid FROM pg_stat_activity WHERE usename = '{role}'");
        // Before version 14, `pg_terminate_backend` cannot wait.
        books
            .execute(format!(
                "DO $$ DECLARE old int; BEGIN FOR old IN {sessions} LOOP
                   WHILE pg_terminate_backend(old) LOOP PERFORM pg_sleep(0.01); END LOOP;
                 END LOOP; END $$"
            ))
            .await;
    };
    let harness = Harness::with_store(Inbox::new(pool), |consumer, inbox| {
        identified(consumer).max_attempts(1).transactional(inbox, PlaceOrder::default())
    });
    harness.settled().await;
    set_read_only(true).await;
    harness.deliver_envelope(orders([0]).remove(0));
    harness.wait_until(|status| status.problems.contains(&Problem::StoreDown)).await;
    set_read_only(false).await;
    assert_eq!(harness.settled().await.counts.applied, 1);
    assert_eq!(books.progress().await, 1, "no earlier call drew a sequence number");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_does_not_keep_the_pools_only_connection_from_the_service() {
    let _servers = servers::shared().await;
    let (books, queue) = (Books::on_postgres().await, MemorySource::new());
    let (pool, refill) = (open::<Postgres>(&books.url, 1).await.unwrap(), queue.clone());
    // Each message sends the next, so the backlog never ends.
    let handler = async move |number: Message<u64>, _: &mut Tx<Postgres>| {
        Ok(refill.push(Envelope::json(&(*number + 1))?))
    };
    queue.push(Envelope::new("0"));
    let consumer = Consumer::builder("busy").source(queue).id(Id::content_hash());
    let running = Running::start(consumer.transactional(Inbox::new(pool.clone()), handler));
    running.until(|status| status.counts.applied >= 100).await;
    for _ in 0..10 {
        pool.execute("SELECT 1").await.expect("the service gets its turn");
    }
}

#[tokio::test]
async fn migrations_run_once_when_raced_and_beside_the_apps_own() {
    let _servers = servers::shared().await;
    let own = |version, sql: &'static str| {
        Migration::new(version, "own".into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    let migrations = [
        own(1, "CREATE TABLE customers (id integer)"),
        own(2, "CREATE TABLE invoices (id integer)"),
    ];
    for books in Books::on_each().await {
        on_pool!(&books.pool, pool => {
            Migrator::with_migrations(migrations[..1].to_vec()).run(pool).await.unwrap();
            let inboxes = [(); 4].map(|()| SqlStore::new(pool.clone()));
            join_all(inboxes.iter().map(SqlStore::migrate)).await.into_iter().for_each(Result::unwrap);
            Migrator::with_migrations(migrations.to_vec()).run(pool).await.unwrap();
        });
        assert_eq!(books.number("SELECT count(*) FROM _sqlx_migrations").await, 2);
        assert_eq!(books.number("SELECT count(*) FROM onceward_migrations").await, 4);
    }
}

#[tokio::test]
async fn without_ddl_rights_it_names_the_fix_and_runs_once_an_administrator_has_migrated() {
    let _servers = servers::shared().await;
    let (books, role) = (Books::on_postgres().await, fresh_name());
    let schema = books.url.rsplit("%3D").next().unwrap();
    books
        .execute(format!(
            "CREATE ROLE {role} LOGIN PASSWORD 'onceward'; GRANT USAGE ON SCHEMA {schema} TO {role}"
        ))
        .await;
    let inbox = Inbox::new(
        PgPoolOptions::new()
            .connect_lazy(&books.url.replacen("//postgres", &format!("//{role}"), 1))
            .unwrap(),
    );
    let error = inbox.open().await.unwrap_err().to_string();
    assert!(
        error.contains("SqlStore::migrations()") && error.contains("permission denied"),
        "{error}"
    );

    books.execute(SqlStore::<Postgres>::migrations().concat()).await;
    books.execute(format!("GRANT SELECT ON onceward_migrations TO {role}")).await;
    assert!(
        inbox.open().await.unwrap_err().to_string().contains("cannot read and write its tables")
    );

    books
        .execute(format!(
            "GRANT SELECT, INSERT, UPDATE, DELETE ON onceward_inbox, onceward_claims TO {role}"
        ))
        .await;
    let harness = Harness::with_store(inbox, |consumer, inbox| {
        identified(consumer).transactional(
            inbox,
            async |order: Message<Order>, _: &mut Tx<Postgres>| {
                if order.attempt() == 1 { Err("not yet".into()) } else { Ok(()) }
            },
        )
    });
    harness.deliver_envelope(orders([0]).remove(0));
    assert_eq!(harness.settled().await.counts.applied, 1);
}
