//! Writes one record for each order, in Kafka transactions.

use std::time::Duration;

use clap::Parser;
use onceward::{
    Consumer, Envelope, Id, KafkaSource, KafkaTransaction, Lanes, Message, Outgoing,
    shutdown_signal,
};
use onceward_examples::local;
use onceward_examples::monitor::{Monitor, log_to_stderr};
use onceward_examples::orders::{Order, PlaceOrder};

/// Writes one record for each order, in Kafka transactions
#[derive(Parser)]
struct Flags {
    /// The consumer's name, and its Kafka group
    #[arg(long, default_value = "transform")]
    name: String,
    /// Kafka's bootstrap servers
    #[arg(long, value_name = "HOST:PORT", default_value = local::KAFKA)]
    kafka: String,
    /// The topic to read [default: orders, created if missing]
    #[arg(long, value_name = "T")]
    topic: Option<String>,
    /// The topic to write, created if missing
    #[arg(long, value_name = "U", default_value = "orders-checked")]
    out_topic: String,
    /// Wait this long inside the handler
    #[arg(long, value_name = "N", default_value_t = 0)]
    handler_ms: u64,
    #[command(flatten)]
    monitor: Monitor,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (Flags { name, kafka, topic, out_topic, handler_ms, monitor }, shutdown) =
        (Flags::parse(), shutdown_signal());
    log_to_stderr();
    let topic = local::topic_or_sample(&kafka, topic).await?;
    local::create_topic(&kafka, &out_topic, 8).await?;

    let check = async move |order: Message<Order>| {
        PlaceOrder { delay: Duration::from_millis(handler_ms) }.prepare(&order).await?;
        let body = order.envelope().body.clone().unwrap_or_default();
        let checked = Envelope::new(body)
            .with_record_key(order.order_id.clone())
            .with_message_id(order.id().to_vec());
        Ok(vec![Outgoing::new(out_topic, checked)])
    };
    let consumer =
        Consumer::builder(name).id(Id::json("/messageId")).lanes(Lanes::by(Id::json("/orderId")));
    let consumer = consumer.kafka_transaction(KafkaSource::new(kafka).topic(topic), check);
    monitor.watch(&consumer).await?;
    Ok(consumer.run_until(shutdown).await?)
}
