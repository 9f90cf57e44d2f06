//! A TCP relay on loopback, whose connections can be cut and whose replies can be held back.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

/// Kafka's second listener, and the port that it sends its clients to.
const KAFKA_RELAYED: (u16, u16) = (17094, 17095);

/// Stands in front of one server until it is dropped.
pub struct Relay {
    /// The address to give to clients.
    pub address: String,
    upstream: String,
    connections: Arc<Mutex<JoinSet<()>>>,
    is_holding: watch::Sender<bool>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    /// A relay to the server in this URL.
    pub async fn to(url: &str) -> Self {
        let port = crate::servers::PORTS.into_iter().find(|port| url.contains(&format!(":{port}")));
        Self::between(0, port.expect("the URL is one of our servers'")).await
    }

    /// The relay to Kafka. Its port is fixed, so only a test that has the servers to itself may use it.
    pub async fn to_kafka() -> Self {
        Self::between(KAFKA_RELAYED.1, KAFKA_RELAYED.0).await
    }

    async fn between(port: u16, upstream_port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let (address, upstream) =
            (listener.local_addr().unwrap().to_string(), format!("127.0.0.1:{upstream_port}"));
        let (connections, is_holding) =
            (Arc::<Mutex<JoinSet<()>>>::default(), watch::Sender::new(false));
        let (open, server, held) = (connections.clone(), upstream.clone(), is_holding.subscribe());
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let carried = carry(client, server.clone(), held.clone());
                open.lock().unwrap().spawn(async { drop(carried.await) });
            }
        });
        Self {
            address,
            upstream,
            connections,
            is_holding,
            _accepting: AbortOnDropHandle::new(accepting),
        }
    }

    /// The URL, changed to lead through the relay.
    pub fn reroute(&self, url: &str) -> String {
        url.replace(&self.upstream, &self.address)
    }

    /// Cuts every open connection. New ones work.
    pub fn cut(&self) {
        *self.connections.lock().unwrap() = JoinSet::new();
    }

    /// Holds back what the server sends, or lets it through again.
    pub fn hold_replies(&self, hold: bool) {
        self.is_holding.send_replace(hold);
    }
}

async fn carry(
    mut client: TcpStream,
    upstream: String,
    mut held: watch::Receiver<bool>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let replies = async {
        let mut buffer = vec![0; 64 << 10];
        while let size @ 1.. = from_server.read(&mut buffer).await? {
            drop(held.wait_for(|is_holding| !is_holding).await);
            to_client.write_all(&buffer[..size]).await?;
        }
        Ok(())
    };
    tokio::select! {
        requests = tokio::io::copy(&mut from_client, &mut to_server) => requests.map(drop),
        replies = replies => replies,
    }
}
