"""The network. The campaign's own namespace routes between the hosts, and has no way out."""

import fcntl
import os
import queue
import socket
import struct
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

ROUTER = "127.7.0.1"  # The producers and the judge are here.
MTU = 65_000
_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001


def ip(*commands, check=True):
    lines = "\n".join(commands)
    subprocess.run(["ip", "-batch", "-"], input=lines, text=True, check=check, capture_output=True)


class Network:
    """Packets on a troubled link take a detour through this process, which drops or delays them."""

    def __init__(self):
        self._troubles, self.struck = {}, Counter()
        self._delayed = queue.PriorityQueue()
        settings = {"ip_forward": 1, "conf/all/route_localnet": 1, "conf/all/accept_local": 1}
        settings |= {"conf/all/rp_filter": 0, "conf/default/rp_filter": 0}
        for name, value in settings.items():
            Path("/proc/sys/net/ipv4", name).write_text(str(value))
        self._detour = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(self._detour, _TUNSETIFF, struct.pack("16sH", b"detour", _IFF_TUN_NO_PI))
        ip(
            "link set lo up",
            "address delete 127.0.0.1/8 dev lo",
            "address add 127.0.0.1/32 dev lo",
            f"address add {ROUTER}/32 dev lo scope global",
            f"link set detour mtu {MTU} up",
            "route add default dev detour table 7",
        )
        for loop in (self._take, self._deliver):
            threading.Thread(target=loop, daemon=True).start()

    @contextmanager
    def troubled(self, links, delay_seconds=None):
        """Drop or delay what each link's first host sends to its second. None is the router.

        Yield a function that counts the packets which have been struck.
        """
        pairs = [(a.address if a else ROUTER, b.address) for a, b in links]
        rules = [f"iif {a.link if a else 'lo'} to {b.address} lookup 7" for a, b in links]
        before = sum(self.struck[pair] for pair in pairs)
        self._troubles |= dict.fromkeys(pairs, delay_seconds)
        ip(*(f"rule add {rule}" for rule in rules))
        try:
            yield lambda: sum(self.struck[pair] for pair in pairs) - before
        finally:
            ip(*(f"rule delete {rule}" for rule in rules))
            self._troubles |= dict.fromkeys(pairs, 0)

    def _take(self):
        while packet := os.read(self._detour, MTU):
            pair = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
            self.struck[pair] += 1
            if (delay := self._troubles.get(pair)) is not None:
                self._delayed.put((time.monotonic() + delay, packet))

    def _deliver(self):
        while True:
            due, packet = self._delayed.get()
            time.sleep(max(0, due - time.monotonic()))
            with suppress(OSError):
                os.write(self._detour, packet)
