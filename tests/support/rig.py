"""A table with its groups in this process, which work a step at a time, on a real Redis."""

import itertools

import headrace
from headrace import Table
from headrace.cluster.core import names
from headrace.cluster.registrar import Declared, Registrar
from headrace.cluster.worker.group import Group
from headrace.sources.landing.folder import LandingFolder, attach
from headrace.sources.landing.listing import Folder
from headrace.storage.storage import Storage
from headrace.table.journals.rejects import read_rejects
from support.tables import open_view


class Rig:
    def __init__(self, server, path, groups=1, landing=(), **definition):
        self.server, self.path, self._starts = server, path, itertools.count()
        self.table = Table.create(path, key="id", **{"shards": 2 * groups} | definition)
        folders = [f if isinstance(f, Folder) else Folder(Storage(f)) for f in landing]
        attach(LandingFolder.of(open_view(path), folders), confirms_cleaning=True)
        declared = Declared("t", lambda: open_view(path), folders, "auto")
        self.registrar = Registrar(server.client, [declared], groups, "a.toml")
        self.registrar.start()
        self._holders = {}
        self.groups = [self.start(number) for number in range(groups)]
        self.client = headrace.connect(server.url, push_timeout=0)

    def start(self, number, has_ousted=False):
        self._holders[names.lease_key(number)] = holder = f"worker {next(self._starts)}"
        self.server.client.mset(self._holders)
        folder = self.path.with_name(holder)
        return Group(self.server.url, folder, number, holder, has_ousted=has_ousted)

    def recover(self):
        self.server.client.delete(names.routing_key("t"))
        self.registrar.renew()
        self.server.client.mset(self._holders)

    def drain(self):
        for group in self.groups:
            while (outcome := group.drain("t")) != "0 pushes":
                assert outcome.endswith(" pushes")

    def wait(self, receipt):
        """It takes a round for a receipt to ask the table, and one for the answer."""
        for _ in range(2):
            if receipt.state in ("accepted", "unknown"):
                self.drain()
        return receipt.wait(0)

    def rejects(self):
        store = open_view(self.path)
        return [kept.reject for kept in read_rejects(store.storage, store.state, 0)]
