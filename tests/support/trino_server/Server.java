import com.google.inject.Module;
import com.google.inject.multibindings.MapBinder;
import io.trino.filesystem.TrinoFileSystemFactory;
import io.trino.filesystem.local.LocalFileSystemFactory;
import io.trino.plugin.deltalake.DeltaLakeConnectorFactory;
import io.trino.plugin.deltalake.DeltaLakePlugin;
import io.trino.server.testing.TestingTrinoServer;
import io.trino.spi.connector.Connector;
import io.trino.spi.connector.ConnectorContext;
import io.trino.spi.connector.ConnectorFactory;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/**
 * A whole Trino on loopback, whose catalog `delta` sees the given folder as `local:///`.
 * It prints its port, and ends when its input is closed.
 */
public class Server {
    public static void main(String[] arguments) throws Exception {
        // Trino reads local files through Hadoop, which does not run on Java 24 and later.
        Module localFiles = binder -> MapBinder
                .newMapBinder(binder, String.class, TrinoFileSystemFactory.class)
                .addBinding("local")
                .toInstance(new LocalFileSystemFactory(Path.of(arguments[0])));
        ConnectorFactory factory = new DeltaLakeConnectorFactory() {
            @Override
            public Connector create(String name, Map<String, String> config, ConnectorContext context) {
                return createConnector(name, config, context, Optional.empty(), localFiles);
            }
        };
        var output = System.out;  // Trino takes it over for its log.
        var server = TestingTrinoServer.create();
        server.installPlugin(new DeltaLakePlugin() {
            @Override
            public Iterable<ConnectorFactory> getConnectorFactories() {
                return List.of(factory);
            }
        });
        server.createCatalog("delta", factory.getName(), Map.of(
                "fs.hadoop.enabled", "false",
                "hive.metastore", "file",
                "hive.metastore.catalog.dir", "local:///" + arguments[1],
                "delta.register-table-procedure.enabled", "true"));
        output.println(server.getAddress().getPort());
        System.in.read();
        Runtime.getRuntime().halt(0);
    }
}
