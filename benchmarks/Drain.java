import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.JsonByteArray;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;

/**
 * Drain PROPERTIES COUNT: runs a connector, turns its events into JSON as for Kafka, and drops
 * them. It succeeds once it has seen COUNT changes. Tombstones are not counted.
 */
public class Drain {
    public static void main(String[] arguments) throws Exception {
        var settings = new Properties();
        settings.load(Files.newBufferedReader(Path.of(arguments[0])));
        var left = new AtomicLong(Long.parseLong(arguments[1]));
        DebeziumEngine.create(JsonByteArray.class)
                .using(settings)
                .using((succeeded, message, error) -> {
                    System.err.println(message);
                    if (error != null) error.printStackTrace();
                    Runtime.getRuntime().halt(1);
                })
                .notifying((events, committer) -> {
                    for (var event : events) {
                        if (event.value() != null) left.decrementAndGet();
                        committer.markProcessed(event);
                    }
                    committer.markBatchFinished();
                    if (left.get() <= 0) Runtime.getRuntime().halt(left.get() == 0 ? 0 : 1);
                })
                .build()
                .run();
    }
}
