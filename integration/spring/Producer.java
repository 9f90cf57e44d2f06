import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitMessagingTemplate;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.support.KafkaHeaders;
import org.springframework.messaging.support.MessageBuilder;

/** Sends three events to Kafka and to RabbitMQ as Spring does, with a UUID, a text and a number for ids. */
final class Producer {
    private Producer() {}

    public static void main(String[] args) throws Exception {
        String destination = args[2];
        String body = args[3];
        Map<String, Object> options = Map.of("bootstrap.servers", args[0]);
        var producers = new DefaultKafkaProducerFactory<>(options, new StringSerializer(), new StringSerializer());
        var kafka = new KafkaTemplate<>(producers);
        var connections = new CachingConnectionFactory(java.net.URI.create(args[1]));
        var rabbit = new RabbitMessagingTemplate(new RabbitTemplate(connections));

        for (Object id : List.<Object>of(UUID.fromString("00112233-4455-6677-8899-aabbccddeeff"), "e-1", 7L)) {
            var message = MessageBuilder.withPayload(body).setHeader("eventId", id);
            rabbit.send(destination, message.build());
            kafka.send(message.setHeader(KafkaHeaders.TOPIC, destination).build()).get();
        }
        producers.destroy();
        connections.destroy();
    }
}
