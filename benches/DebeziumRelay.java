import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ConnectionFactory;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import io.debezium.engine.format.KeyValueHeaderChangeEventFormat;
import java.io.BufferedReader;
import java.io.Closeable;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.TimeoutException;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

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

/**
 * The second baseline: claims 100 pending rows, publishes them all, waits once for the confirms and
 * marks them in one statement. It pauses only after a short batch.
 */
final class PollingRelay {
    private static final int BATCH = 100;
    private static final int PAUSE_MILLISECONDS = 50;
    private static final String CLAIM = """
            SELECT outbox_id, aggregate_type, aggregate_id, event_type, event_version, payload_json,
                   headers_json ->> 'correlation_id', created_at
            FROM outbox_messages WHERE status = 'pending'
            ORDER BY created_at LIMIT %d FOR UPDATE SKIP LOCKED""".formatted(BATCH);
    private static final String MARK =
            "UPDATE outbox_messages SET status = 'published', published_at = now() WHERE outbox_id = ANY (?::uuid[])";

    private volatile boolean stopping;

    static Closeable start(Properties settings, Channel channel) {
        var relay = new PollingRelay();
        var thread = new Thread(() -> relay.run(settings, channel));
        thread.start();
        return () -> {
            relay.stopping = true;
            try {
                thread.join();
            } catch (InterruptedException error) {
                throw new IOException(error);
            }
        };
    }

    private void run(Properties settings, Channel channel) {
        try (var database = DriverManager.getConnection(settings.getProperty("jdbc.url"))) {
            // A table that starts empty would otherwise keep a plan that scans all of it.
            database.createStatement().execute("SET enable_seqscan = off");
            database.setAutoCommit(false);
            PreparedStatement claim = database.prepareStatement(CLAIM);
            PreparedStatement mark = database.prepareStatement(MARK);
            while (!stopping) {
                List<String> ids = publish(claim.executeQuery(), channel, settings);
                if (!ids.isEmpty()) {
                    channel.waitForConfirmsOrDie(30_000);
                    mark.setArray(1, database.createArrayOf("text", ids.toArray()));
                    mark.executeUpdate();
                }
                database.commit();
                if (ids.size() < BATCH) {
                    Thread.sleep(PAUSE_MILLISECONDS);
                }
            }
        } catch (Exception error) {
            RelayHost.fail(error);
        }
    }

    private static List<String> publish(ResultSet row, Channel channel, Properties settings) throws Exception {
        String exchange = settings.getProperty("amqp.exchange");
        boolean keyPerAggregate = Boolean.parseBoolean(settings.getProperty("amqp.key.per.aggregate"));
        var ids = new ArrayList<String>(BATCH);
        while (row.next()) {
            String id = row.getString(1), aggregate = row.getString(3), type = row.getString(4);
            Map<String, Object> headers = Map.of(
                    "aggregate_type", row.getString(2), "aggregate_id", aggregate, "event_type", type,
                    "event_version", row.getInt(5), "correlation_id", row.getString(7));
            var properties = new AMQP.BasicProperties.Builder()
                    .deliveryMode(2).contentType("application/json").messageId(id).type(type)
                    .correlationId(row.getString(7)).timestamp(row.getTimestamp(8)).headers(headers).build();
            channel.basicPublish(exchange, keyPerAggregate ? type + "." + aggregate : type, properties, row.getBytes(6));
            ids.add(id);
        }
        return ids;
    }
}

/**
 * Runs one relay after another in one JVM, so that compiled code outlives a measurement. A line on
 * stdin names a properties file and starts a relay; the next stops it, which is answered on stdout.
 */
final class RelayHost {
    public static void main(String[] args) {
        var commands = new BufferedReader(new InputStreamReader(System.in));
        try {
            for (String file; (file = commands.readLine()) != null; ) {
                var settings = new Properties();
                try (var input = new FileInputStream(file)) {
                    settings.load(input);
                }
                try (var connection = broker(settings).newConnection()) {
                    Channel channel = connection.createChannel();
                    channel.confirmSelect();
                    Closeable relay = settings.containsKey("connector.class")
                            ? DebeziumRelay.start(settings, channel)
                            : PollingRelay.start(settings, channel);
                    commands.readLine();
                    relay.close();
                }
                System.out.println("stopped " + file);
            }
        } catch (Exception error) {
            fail(error);
        }
        System.exit(0);
    }

    static void fail(Exception error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }

    private static ConnectionFactory broker(Properties settings) throws Exception {
        var broker = new ConnectionFactory();
        broker.setHost("127.0.0.1");
        broker.setPort(Integer.parseInt(settings.getProperty("amqp.port")));
        String authority = settings.getProperty("amqp.cacertfile");
        if (authority != null) {
            var store = KeyStore.getInstance(KeyStore.getDefaultType());
            store.load(null, null);
            try (var input = new FileInputStream(authority)) {
                store.setCertificateEntry("ca", CertificateFactory.getInstance("X.509").generateCertificate(input));
            }
            var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
            trust.init(store);
            var context = SSLContext.getInstance("TLS");
            context.init(null, trust.getTrustManagers(), null);
            broker.useSslProtocol(context);
        }
        return broker;
    }
}
