//! The migration guide's ways to carry ids over, as they are printed there.

use std::path::Path;

use onceward::RedisStore;
use onceward_integration::process::built;
use onceward_integration::servers::REDIS;

use crate::common::*;

/// The block of code that has these words, for a consumer of this name.
fn snippet(words: &str, name: &str) -> String {
    let mut blocks = include_str!("../../../docs/migrating.md").split("```").skip(1).step_by(2);
    let (_language, code) =
        blocks.find(|block| block.contains(words)).unwrap().split_once('\n').unwrap();
    code.replace("billing", name)
}

/// Three orders come, and the old consumer has processed the first two.
async fn assert_only_the_third_runs(name: &str, finish: impl FnOnce(ConsumerBuilder) -> Consumer) {
    let source = MemorySource::new();
    orders(0..3).into_iter().for_each(|order| source.push(order));
    let consumer = finish(Consumer::builder(name).source(source).id(Id::json("/messageId")));
    let counts = Running::start(consumer).finish(3).await.counts;
    assert_eq!((counts.applied, counts.duplicates), (1, 2));
}

#[tokio::test]
async fn ids_that_were_copied_to_redis_are_skipped() {
    let _servers = servers::shared().await;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("ids.txt"), "m-0\nm-1\n").unwrap();
    let redis_cli = Path::new(&servers::program("redis-server")).with_file_name("redis-cli");
    for way in ["onceward key done", "| redis-cli"] {
        let name = fresh_name();
        let script = snippet(way, &name)
            .replace("onceward key", &format!("'{}' key", built("onceward").display()))
            .replace("redis://localhost", REDIS)
            .replace("redis-cli", &format!("'{}' -u {REDIS}", redis_cli.display()));
        let mut shell = tokio::process::Command::new("sh");
        let output = shell.args(["-c", &script]).current_dir(&folder).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        let handler = async |_: Message<Order>| Ok(());
        assert_only_the_third_runs(&name, |consumer| {
            consumer.leased(RedisStore::new(REDIS), handler)
        })
        .await;
    }
}

#[tokio::test]
async fn ids_that_were_copied_to_the_inbox_or_stay_in_the_old_table_are_skipped() {
    let _servers = servers::shared().await;
    for is_copied in [true, false] {
        let books = Books::on_postgres().await;
        books.execute("CREATE TABLE processed (id text PRIMARY KEY); INSERT INTO processed VALUES ('m-0'), ('m-1')").await;
        let inbox = Inbox::new(sqlx::PgPool::connect(&books.url).await.unwrap())
            .already_applied_on("processed_pkey");
        if is_copied {
            crate::command::json(&format!("migrate --database {}", books.url), 0).await;
            books.execute(snippet("INSERT INTO onceward_inbox", "billing")).await;
            books.execute("DELETE FROM processed").await;
        }
        let handler = async |order: Message<Order>, tx: &mut Tx<sqlx::Postgres>| {
            let id = str::from_utf8(order.id()).unwrap();
            sqlx::query("INSERT INTO processed (id) VALUES ($1)")
                .bind(id)
                .execute(tx.conn())
                .await?;
            Ok(())
        };
        assert_only_the_third_runs("billing", |consumer| consumer.transactional(inbox, handler))
            .await;
    }
}
