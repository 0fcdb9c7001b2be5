import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import io.debezium.transforms.ExtractNewRecordState;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;

/**
 * Runs the connector that FOLDER/connector.properties describes until its input closes, and writes
 * each event to a file of FOLDER in each of three forms, and its key to a fourth.
 */
public class Capture {
    record Form(FileOutputStream file, JsonConverter converter) {
        static Form of(Path path, boolean hasSchemas) throws IOException {
            var converter = new JsonConverter();
            converter.configure(Map.of("schemas.enable", hasSchemas, "replace.null.with.default", false), false);
            return new Form(new FileOutputStream(path.toFile()), converter);
        }

        void write(SourceRecord event) {
            if (event != null) write(event.valueSchema(), event.value());
        }

        void write(Schema schema, Object value) {
            byte[] line = converter.fromConnectData("", schema, value);
            try {
                file.write(line == null ? "null".getBytes() : line);
                file.write('\n');
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        var folder = Path.of(arguments[0]);
        var settings = new Properties();
        settings.load(Files.newBufferedReader(folder.resolve("connector.properties")));
        var flatten = new ExtractNewRecordState<SourceRecord>();
        flatten.configure(Map.of(
                "delete.tombstone.handling.mode", "rewrite",
                "add.fields", "op,table,lsn",
                "replace.null.with.default", "false"));
        var flat = Form.of(folder.resolve("flat.jsonl"), true);
        var typed = Form.of(folder.resolve("typed.jsonl"), true);
        var bare = Form.of(folder.resolve("bare.jsonl"), false);
        var keys = Form.of(folder.resolve("keys.jsonl"), true);
        var engine = DebeziumEngine.create(Connect.class)
                .using(settings)
                .using((succeeded, message, error) -> {
                    System.err.println(message);
                    if (error != null) error.printStackTrace();
                    Runtime.getRuntime().halt(1);
                })
                .notifying((events, committer) -> {
                    for (var event : events) {
                        flat.write(flatten.apply(event.value()));
                        keys.write(event.value().keySchema(), event.value().key());
                        typed.write(event.value());
                        bare.write(event.value());
                        committer.markProcessed(event);
                    }
                    committer.markBatchFinished();
                })
                .build();
        new Thread(engine).start();
        System.in.readAllBytes();
        Runtime.getRuntime().halt(0);
    }
}
