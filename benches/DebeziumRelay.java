import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import io.debezium.engine.format.KeyValueHeaderChangeEventFormat;
import java.io.Closeable;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.TimeoutException;

/**
 * The benchmark peer: Debezium's engine, Postgres connector and outbox Event Router, delivering
 * to RabbitMQ the way Debezium Server's sink does (persistent messages, one channel, one wait for
 * confirms per batch). With no exchange set, each topic is an exchange and the routing key is empty.
 */
final class DebeziumRelay {
    static Closeable start(Properties settings, Channel channel) {
        String exchange = settings.getProperty("amqp.exchange");
        var engine = DebeziumEngine.create(KeyValueHeaderChangeEventFormat.of(Json.class, Json.class, Json.class))
                .using(settings)
                .using((ok, message, error) -> {
                    if (!ok) {
                        RelayHost.fail(new IllegalStateException(message, error));
                    }
                })
                .notifying((batch, committer) -> {
                    deliver(channel, exchange, batch);
                    for (var event : batch) {
                        committer.markProcessed(event);
                    }
                    committer.markBatchFinished();
                })
                .build();
        new Thread(engine).start();
        return engine;
    }

    private static void deliver(Channel channel, String exchange, List<ChangeEvent<String, String>> batch)
            throws InterruptedException {
        try {
            for (var event : batch) {
                var headers = new HashMap<String, Object>();
                event.headers().forEach(header -> headers.put(header.getKey(), header.getValue()));
                var properties = new AMQP.BasicProperties.Builder().deliveryMode(2).headers(headers).build();
                byte[] body = event.value().getBytes(StandardCharsets.UTF_8);
                if (exchange == null) {
                    channel.basicPublish(event.destination(), "", properties, body);
                } else {
                    channel.basicPublish(exchange, event.destination(), properties, body);
                }
            }
            channel.waitForConfirmsOrDie(30_000);
        } catch (IOException | TimeoutException error) {
            throw new IllegalStateException(error);
        }
    }
}
