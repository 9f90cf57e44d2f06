//! The servers of `make services`, which tests share, or take for themselves to stop and start.

use std::net::TcpStream;
use std::process::Command;

pub use onceward_examples::local::{AMQP, KAFKA, MYSQL, POSTGRES, REDIS, ROCKETMQ};
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// The ports that clients use.
pub const PORTS: [u16; 6] = [17092, 17672, 17881, 17379, 17432, 17306];

static SERVERS: RwLock<()> = RwLock::const_new(());

/// Keeps the servers up and as they are, while the result lives.
pub async fn shared() -> RwLockReadGuard<'static, ()> {
    let guard = SERVERS.read().await;
    assert_up();
    guard
}

/// Keeps other tests off the servers, while the result lives.
pub async fn exclusive() -> RwLockWriteGuard<'static, ()> {
    let guard = SERVERS.write().await;
    assert_up();
    guard
}

fn assert_up() {
    for port in PORTS {
        let reached = TcpStream::connect(("127.0.0.1", port));
        assert!(
            reached.is_ok(),
            "no server listens on port {port}; start them with `make services`"
        );
    }
}

/// Servers that are stopped. They start again when this is dropped, also in a failed test.
#[must_use]
pub struct Outage(&'static [&'static str]);

impl Outage {
    /// Stops the servers with these names.
    pub async fn of(servers: &'static [&'static str]) -> Self {
        let stopped = tokio::task::spawn_blocking(move || services("stop", servers)).await;
        assert!(stopped.unwrap(), "{servers:?} did not stop");
        Self(servers)
    }

    /// Starts them without blocking the runtime.
    pub async fn end(self) {
        tokio::task::spawn_blocking(|| drop(self)).await.unwrap();
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        assert!(
            services("start", self.0) || std::thread::panicking(),
            "{:?} did not start",
            self.0
        );
    }
}

fn services(command: &str, servers: &[&str]) -> bool {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/services/services.sh");
    Command::new("bash")
        .args([script, command])
        .args(servers)
        .status()
        .is_ok_and(|status| status.success())
}
