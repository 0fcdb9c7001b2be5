"""Redis and RabbitMQ as operators run them, each on loopback."""

import os
import signal
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, suppress

from kombu import Connection
from redis import Redis, RedisError

from support.monitoring import program
from support.processes import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Servers(ExitStack):
    """Starts servers in a folder, and ends them all at the end of its block."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def redis(self, *settings, flags=(), **client):
        """Return the port of a new server, and a client of it. `{port}` stands for the port."""
        port = free_port()
        (folder := self._folder / f"redis{port}").mkdir()
        lines = ["bind 127.0.0.1", f"port {port}", f"dir {folder}", *settings]
        (folder / "redis.conf").write_text("\n".join(lines).replace("{port}", str(port)))
        self._start([program("redis-server"), folder / "redis.conf", *flags])
        redis = Redis("127.0.0.1", port, decode_responses=True, **client)
        wait_until(lambda: _succeeds(redis.ping, RedisError))
        return port, redis

    def pair(self, *settings, **client):
        """Return a master and its replica, each with its port."""
        settings = "repl-diskless-sync-delay 0", *settings
        master = self.redis(*settings, **client)
        replica = self.redis(*settings, f"replicaof 127.0.0.1 {master[0]}", **client)
        wait_until(lambda: replica[1].info("replication")["master_link_status"] == "up")
        return master, replica

    def rabbitmq(self):
        """Return the URL of a new broker."""
        server, port, mapper = program("rabbitmq-server"), free_port(), free_port()
        (folder := self._folder / "rabbitmq").mkdir()
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{port}\ndistribution.listener.interface = 127.0.0.1\n"
        )
        environment = {
            "HOME": str(folder),
            "ERL_EPMD_PORT": str(mapper),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false +sbwt none",
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
        }
        self._start([program("epmd")], environment)
        self._start([server], environment)
        url = f"amqp://guest:guest@127.0.0.1:{port}//"

        def connect():
            with Connection(url) as connection:
                connection.connect()

        wait_until(lambda: _succeeds(connect, OSError), 120)
        return url

    def address(self, port):
        """Return a proxy. Setting its `target` sends later connections elsewhere, as DNS does."""
        proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Forwarder)
        proxy.target, proxy.daemon_threads = port, True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        self.callback(proxy.server_close)
        self.callback(proxy.shutdown)
        return proxy

    def _start(self, command, environment=()):
        process = subprocess.Popen(
            command,
            env=os.environ | dict(environment),
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.callback(process.wait)
        self.callback(_succeeds, lambda: os.killpg(process.pid, signal.SIGKILL), ProcessLookupError)


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as server:
            threading.Thread(target=_copy, args=[server, self.request], daemon=True).start()
            _copy(self.request, server)


def _copy(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while content := source.recv(1 << 16):
            sink.sendall(content)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _succeeds(call, error):
    with suppress(error):
        call()
        return True
    return False
