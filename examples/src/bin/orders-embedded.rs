//! Applies each order in a file once, with no server.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use onceward::memory::MemorySource;
use onceward::sqlx::Sqlite;
use onceward::{Consumer, Envelope, Id, Inbox, Lanes, shutdown_signal};
use onceward_examples::{books, orders::PlaceOrder};

/// Applies each order in a JSON Lines file once, through a SQLite inbox
#[derive(Parser)]
struct Flags {
    /// One order on each line
    file: PathBuf,
    /// Where the orders and the inbox are kept
    #[arg(long, value_name = "URL", default_value = "sqlite:orders.db")]
    database: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Flags { file, database } = Flags::parse();
    let orders = read_lines(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let pool = books::open::<Sqlite>(&database, 1).await?;

    let consumer = Consumer::builder("orders-embedded")
        .source(orders.clone())
        .id(Id::json("/messageId"))
        .lanes(Lanes::by(Id::json("/orderId")))
        .retention(Duration::from_hours(10 * 365 * 24))
        .brake(false)
        .transactional(Inbox::new(pool.clone()), PlaceOrder::default());
    let handle = consumer.handle();
    consumer.run_until(shutdown_signal()).await?;
    pool.close().await;

    let (counts, mut out) = (handle.status().counts, std::io::stdout().lock());
    writeln!(
        out,
        "applied {}, skipped {} as duplicates, parked {}",
        counts.applied, counts.duplicates, counts.parked
    )?;
    let mut letters = orders.dead_letters();
    letters.sort_by_key(|letter| letter.delivery().origin.offset);
    for letter in letters {
        let line = letter.delivery().envelope.header_text("line").unwrap_or_default();
        writeln!(out, "  line {line}: {}: {}", letter.reason(), letter.error())?;
    }
    ensure!(
        orders.unsettled() == 0,
        "stopped with {} orders left; run it again",
        orders.unsettled()
    );
    Ok(())
}

/// Reads bytes, so that one damaged line is parked and the rest go on.
fn read_lines(file: &Path) -> anyhow::Result<MemorySource> {
    let bytes = std::fs::read(file)?;
    ensure!(
        !matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]),
        "it is UTF-16; save it as UTF-8"
    );
    let (text, orders) =
        (bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes), MemorySource::new());
    let lines = text
        .split(|byte| *byte == b'\n')
        .flat_map(|line| line.trim_ascii().split(|byte| *byte == b'\r'));
    for (line, number) in lines.zip(1_u64..).filter(|(line, _)| !line.trim_ascii().is_empty()) {
        orders.push(Envelope::new(line.to_vec()).with_header("line", number.to_string()));
    }
    orders.finish();
    Ok(orders)
}
