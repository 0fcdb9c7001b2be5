"""Fixtures for the readers that need Java. Tests that use them share one worker, and so one JVM."""

import os
import re
import shutil
import subprocess
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

DELTA = "io.delta:delta-spark_4.2_2.13:4.4.1"
TRINO_SERVER = Path(__file__).with_name("trino_server")
TRINO_VERSION = re.search(r"<trino.version>(\d+)", (TRINO_SERVER / "pom.xml").read_text())[1]
QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]

on_the_java_worker = pytest.mark.xdist_group("java")


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    if not (find_spec("pyspark") and shutil.which("java")):
        pytest.skip("needs the extra `spark`, and Java.")
    from pyspark.sql import SparkSession

    settings = {
        "spark.jars.packages": DELTA,
        "spark.jars.ivySettings": Path(__file__).with_name("ivy_settings.xml"),
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.warehouse.dir": tmp_path_factory.mktemp("warehouse"),
        "spark.sql.session.timeZone": "UTC",
        "spark.driver.host": "127.0.0.1",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.ui.enabled": "false",
        "spark.databricks.delta.retentionDurationCheck.enabled": "false",
        # The rest only makes small jobs quick.
        "spark.driver.extraJavaOptions": " ".join(QUICK_START),
        "spark.sql.shuffle.partitions": 1,
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.sources.parallelPartitionDiscovery.parallelism": 1,
        "spark.databricks.delta.snapshotPartitions": 1,
    }
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        session = (
            SparkSession.builder.master("local[1]")
            .config(map={k: str(v) for k, v in settings.items()})
            .getOrCreate()
        )
    session.sparkContext.setLogLevel("ERROR")
    yield session
    session.stop()


def read_spark(spark, path, suffix=""):
    """Spark's own way to Arrow hangs when a job fails, so the rows come as plain Parquet."""
    with tempfile.TemporaryDirectory() as folder:
        spark.sql(f"SELECT * FROM delta.`{path}` {suffix}").write.mode("append").parquet(folder)
        return pq.read_table(folder)


@pytest.fixture(scope="session")
def trino(tmp_path_factory):
    java = os.environ.get("TRINO_JAVA")
    if not (java and shutil.which("mvn")):
        pytest.skip("needs Maven, and TRINO_JAVA set to the `java` of a JDK 22 or later.")
    root, folder = tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("trino")
    subprocess.run(["bash", TRINO_SERVER / "fetch", folder / "classpath"], check=True)
    program = ["-cp", (folder / "classpath").read_text(), TRINO_SERVER / "Server.java"]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(
            [
                java,
                *QUICK_START,
                "-Xmx2g",
                f"-Djava.io.tmpdir={folder}",
                *program,
                root,
                folder.name,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as server,
    ):
        port = server.stdout.readline()
        assert port, (folder / "log").read_text()[-5000:]
        yield Trino(int(port), root)


class Trino:
    """A client of a Trino that sees the files under `root`."""

    def __init__(self, port, root):
        from trino.dbapi import connect

        self._root = root
        self._cursor = connect(
            host="127.0.0.1", port=port, user="test", catalog="delta", schema="lake", timezone="UTC"
        ).cursor()
        self.query("CREATE SCHEMA IF NOT EXISTS lake")

    def query(self, sql, *values):
        found = self._cursor.execute(sql, values or None).fetchall()
        names = [column.name for column in self._cursor.description or ()]
        return [dict(zip(names, row, strict=True)) for row in found]

    def register(self, path):
        """Return a name for the table that is new, so that nothing about it is cached."""
        name, location = f"t{uuid.uuid4().hex}", f"local:///{path.relative_to(self._root)}"
        self.query(f"CALL system.register_table('lake', '{name}', '{location}')")
        return name

    def read(self, path, suffix=""):
        return pa.Table.from_pylist(self.query(f"SELECT * FROM {self.register(path)} {suffix}"))
