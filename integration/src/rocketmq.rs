//! Makes and inspects RocketMQ's topics and groups.
//!
//! gRPC cannot, and `mqadmin` takes seconds a call, so this speaks the remoting protocol.

use std::time::Duration;

use onceward::RocketMqProxy;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::PATIENCE;
use crate::servers::output_of;

/// The proxy inside the broker, which asks for the key `onceward` and secret `onceward-secret`.
pub const GUARDED: &str = "127.0.0.1:17883";

const NAME_SERVER: &str = "127.0.0.1:17876";
const BROKER: &str = "127.0.0.1:17811";

const CREATE_TOPIC: u16 = 17;
const GET_ROUTE: u16 = 105;
const CREATE_GROUP: u16 = 200;
const GET_CONSUME_STATS: u16 = 208;

/// Returns the reply's body, or else its header.
async fn request(server: &str, code: u16, fields: Value, body: &str) -> Result<String, Value> {
    let header = json!({"code": code, "language": "JAVA", "opaque": 1, "extFields": fields});
    let header = header.to_string();
    let size = |bytes: usize| u32::try_from(bytes).unwrap().to_be_bytes();
    let sizes = [size(4 + header.len() + body.len()), size(header.len())];
    let frame = [sizes.as_flattened(), header.as_bytes(), body.as_bytes()].concat();
    let exchange = async {
        let mut stream = TcpStream::connect(server).await?;
        stream.write_all(&frame).await?;
        let mut reply = vec![0; stream.read_u32().await? as usize - 4];
        let header_size = stream.read_u32().await? as usize;
        stream.read_exact(&mut reply).await.map(|_| (reply, header_size))
    };
    let (reply, header_size) = timeout(PATIENCE, exchange).await.unwrap().unwrap();
    let (header, body) = reply.split_at(header_size);
    let header: Value = serde_json::from_slice(header).unwrap();
    if header["code"] == 0 { Ok(String::from_utf8_lossy(body).into_owned()) } else { Err(header) }
}

/// Makes a topic, of the type `FIFO` or else `NORMAL`.
pub async fn create_topic(topic: &str, queues: i32, is_fifo: bool) {
    let fields = json!({
        "topic": topic, "defaultTopic": "TBW102", "perm": "6", "topicFilterType": "SINGLE_TAG",
        "readQueueNums": queues.to_string(), "writeQueueNums": queues.to_string(), "order": "false",
        "attributes": if is_fifo { "+message.type=FIFO" } else { "+message.type=NORMAL" },
    });
    request(BROKER, CREATE_TOPIC, fields, "").await.unwrap();
    // A proxy that asked too early would remember that there is no such topic.
    let deadline = Instant::now() + PATIENCE;
    while let Err(reply) = request(NAME_SERVER, GET_ROUTE, json!({"topic": topic}), "").await {
        assert!(Instant::now() < deadline, "the name server does not know the topic: {reply}");
        sleep(Duration::from_millis(20)).await;
    }
}

/// Makes a group, with the number of retries that the docs advise.
pub async fn create_group(group: &str, is_ordered: bool) {
    let config =
        json!({"groupName": group, "consumeMessageOrderly": is_ordered, "retryMaxTimes": 10_000});
    request(BROKER, CREATE_GROUP, json!({}), &config.to_string()).await.unwrap();
}

/// Makes all that a consumer needs besides the topics it reads.
pub async fn create_consumer(name: &str, is_ordered: bool) {
    create_group(name, is_ordered).await;
    create_topic(&format!("{name}-dlq"), 1, false).await;
    create_topic(&format!("{name}-replay"), 1, false).await;
}

/// How many messages wait for the group, retries included. Hidden ones count only if it is ordered.
pub async fn backlog(group: &str, topic: &str) -> i64 {
    let mut backlog = 0;
    for topic in [topic.to_owned(), format!("%RETRY%{group}_{topic}")] {
        let fields = json!({"consumerGroup": group, "topic": topic});
        let stats = request(BROKER, GET_CONSUME_STATS, fields, "").await.unwrap();
        // The reply has objects for keys, which no JSON parser accepts.
        let sum = |field: &str| -> i64 {
            let values = stats.split(field).skip(1).map(|rest| rest.split([',', '}']).next());
            values.map(|digits| digits.unwrap().parse::<i64>().unwrap()).sum()
        };
        backlog += sum("\"brokerOffset\":") - sum("\"consumerOffset\":");
    }
    backlog
}

/// Sends one message with Apache's Java producer, which compresses a body of 4 KiB or more.
pub async fn send_from_java(topic: &str, body: &str, tag: &str, keys: &str) {
    let command = ["mqadmin", "sendMessage", "-t", topic, "-p", body, "-c", tag, "-k", keys];
    let said = services(&command).await;
    assert!(said.contains("SEND_OK"), "{said}");
}

/// The guarded proxy over TLS, still without its access key.
pub async fn guarded() -> RocketMqProxy {
    RocketMqProxy::new(GUARDED).tls_with_ca(services(&["certificate"]).await)
}

async fn services(arguments: &[&str]) -> String {
    let arguments = Vec::from_iter(arguments.iter().map(ToString::to_string));
    let run =
        move || output_of("services.sh", &Vec::from_iter(arguments.iter().map(String::as_str)));
    tokio::task::spawn_blocking(run).await.unwrap()
}
