import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ConnectionFactory;
import java.io.BufferedReader;
import java.io.Closeable;
import java.io.FileInputStream;
import java.io.InputStreamReader;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.Properties;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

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
