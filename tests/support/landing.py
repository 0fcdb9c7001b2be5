from headrace.delta.storage import Storage
from headrace.inputs.source import ReadSettings
from headrace.landing.folder import LandingFolder
from headrace.landing.loader import Loader
from headrace.table import rejects
from headrace.table.lone import LoneWriter
from support.tables import open_store

AT_ONCE = {"settle_time": 0}


class Landing:
    """What a group's worker does for a table, in this process. A new one is a restart."""

    def __init__(self, folder, path, clock=None, **settings):
        self.store = open_store(path, clock)
        self.folder = LandingFolder(self.store, Storage(folder))
        writer = LoneWriter(self.store).writer
        self.loader = Loader(self.folder, writer, ReadSettings(**settings))

    def run(self):
        self.folder.poll()
        return self.loader.load()

    @property
    def totals(self):
        self.store.catch_up()
        return self.store.state.totals.get(self.folder.source, {})

    @property
    def rejects(self):
        self.store.catch_up()
        segments = self.store.state.journals.get(rejects.JOURNAL, [])
        return [reject for _, reject in rejects.read_rejects(self.store.storage, segments, 0)]
