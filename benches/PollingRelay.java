import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import java.io.Closeable;
import java.io.IOException;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Properties;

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
