"""What a user declares of a topic, and the settings of librdkafka that follow from it."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from urllib.parse import unquote

from headrace.errors import InvalidUsage

SCHEME = "kafka://"
VARIABLE_PREFIX = "HEADRACE_KAFKA_"
_OF_KUBERNETES = re.compile(rf"{VARIABLE_PREFIX}(SERVICE_|PORT)")  # For a service of that name.
_FROM_VARIABLE = "env:"
_BROKER = r"(?:\[[\w:]+\]|[\w.-]+)(?::\d{1,5})?"
_URL = re.compile(
    rf"kafka://(?P<brokers>{_BROKER}(?:,{_BROKER})*)/(?P<name>[\w.-]{{1,249}})/?(?:\?(?P<query>.*))?",
    re.ASCII | re.DOTALL,
)
_SECRET = re.compile(r"password|secret|passphrase|key\.pem|jaas|oauthbearer\.config|user\.info")
# What a worker runs is for its own machine to say.
_RUNS_CODE = re.compile(r"plugin\.|kinit\.cmd|ssl\.(engine|providers)")
# Each message takes effect once only with these.
FIXED = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "enable.partition.eof": "true",
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "allow.auto.create.topics": "false",
}
_FORMATS = ("auto", "jsonl", "debezium")


@dataclass(frozen=True, kw_only=True)
class Topic:
    """A topic that feeds a table. It holds no secret, only the names of variables."""

    url: str
    mode: str | None = None  # None keeps the one that the table has last read it with.
    until: list[int] | None = None  # By partition, the offsets at which reading ends.

    @property
    def name(self) -> str:
        return self._parts["name"]

    @property
    def source(self) -> str:
        """What a table keeps its position under. The brokers' addresses may change."""
        return f"kafka:{self.name}"

    @property
    def origin(self) -> str:
        return f"{SCHEME}{self._parts['brokers']}/{self.name}"

    @property
    def parameters(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in (self._parts["query"] or "").split("&") if pair)
        return {unquote(name).lower(): unquote(value) for name, _, value in pairs}

    def client_settings(self) -> dict[str, str]:
        """Return librdkafka's settings, secrets included. The URL's come before the variables'."""
        settings = {
            name.removeprefix(VARIABLE_PREFIX).lower().replace("_", "."): value
            for name, value in os.environ.items()
            if name.startswith(VARIABLE_PREFIX) and not _OF_KUBERNETES.match(name)
        }
        for name, value in self.parameters.items():
            if value.startswith(_FROM_VARIABLE):
                if (variable := value.removeprefix(_FROM_VARIABLE)) not in os.environ:
                    raise InvalidUsage(
                        f"{self.origin} needs the environment variable {variable} for {name}; set "
                        "it wherever a worker runs."
                    )
                value = os.environ[variable]
            settings[name] = value
        if fixed := sorted(settings.keys() & {*FIXED, "bootstrap.servers"}):
            raise InvalidUsage(f"Headrace sets Kafka's {fixed[0]} itself; leave it out.")
        return settings | {"bootstrap.servers": self._parts["brokers"]}

    @property
    def _parts(self) -> re.Match[str]:
        if (found := _URL.fullmatch(self.url)) is None:
            raise InvalidUsage(
                "A topic's URL must look like kafka://HOST:9092/TOPIC. Give a user and a password "
                f"in {VARIABLE_PREFIX}SASL_USERNAME and {VARIABLE_PREFIX}SASL_PASSWORD."
            )
        return found


def is_topic(location: object) -> bool:
    return isinstance(location, str) and location.startswith(SCHEME)


def is_secret(setting: str) -> bool:
    return _SECRET.search(setting) is not None


def declare_topic(url: str, *, mode: str | None = None, format: str = "auto") -> Topic:
    """Check what a user has given. No message quotes a value, which may be a secret."""
    topic = Topic(url=url, mode=mode)
    for name, value in topic.parameters.items():
        variable = VARIABLE_PREFIX + name.upper().replace(".", "_")
        if name in ("schema_registry", "start_from"):
            raise InvalidUsage(f"{name} is an option of the table; give it as --set {name}=...")
        if _RUNS_CODE.search(name):
            raise InvalidUsage(f"Kafka's {name} runs code, so it is taken only from {variable}.")
        if (is_secret(name) or re.search("://[^/]*@", value)) and not value.startswith(
            _FROM_VARIABLE
        ):
            raise InvalidUsage(
                f"Kafka's {name} is a secret, which a topic's URL must not hold; set {variable}, "
                f"or name a variable with {name}=env:VARIABLE."
            )
    if format not in _FORMATS:
        raise InvalidUsage(
            f"A topic's messages are JSON or Avro, not {format}, and each shows which it is; "
            "leave --format out, or give debezium."
        )
    if mode == "sync":
        raise InvalidUsage(
            "A topic holds changes, not the whole table; use the mode upsert or patch."
        )
    if mode == "patch" and format == "debezium":
        raise InvalidUsage(
            "Debezium's events say themselves what they change; use the mode upsert."
        )
    if find_spec("confluent_kafka") is None:
        raise InvalidUsage(
            "A topic needs Kafka's client; install it with: pip install 'headrace[kafka]'"
        )
    return topic
