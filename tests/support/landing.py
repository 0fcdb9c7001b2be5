from headrace import Table
from headrace.inputs.formats.input_file import ReadSettings
from headrace.sources.landing.folder import LandingFolder
from headrace.sources.landing.listing import Folder
from headrace.sources.landing.loader import Loader
from headrace.sources.landing.polling.poller import Poller
from headrace.storage.storage import Storage
from headrace.table.journals import rejects
from headrace.table.standalone import StandaloneWriter
from support.files import drop
from support.tables import open_view

AT_ONCE = {"settle_time": 0}


class Landing:
    """What a group's worker does for a table, in this process. A new one is a restart."""

    def __init__(self, folder, path, clock=None, *, also=(), glob=None, mode=None, **settings):
        self.view = open_view(path, clock)
        given = [
            Folder(Storage(folder), glob, mode=mode),
            *(Folder(Storage(f), glob) for f in also),
        ]
        folders = LandingFolder.of(self.view, given)
        for each in folders:
            each.record()
        self.folder, self.log, self.poll = folders[0], folders[0].log, Poller(folders).poll
        standalone = StandaloneWriter(self.view)
        self.loader = Loader(
            folders, standalone.writer, ReadSettings(**settings), standalone.cache_dir
        )

    def run(self):
        self.poll()
        return self.loader.load()

    @property
    def totals(self):
        self.view.catch_up()
        return self.view.state.totals.get(self.log.source, {})

    @property
    def fates(self):
        self.log.catch_up()
        return {entry.path: file.fate for entry, file in self.log.latest.items()}

    @property
    def rejects(self):
        self.view.catch_up()
        return [k.reject for k in rejects.read_rejects(self.view.storage, self.view.state, 0)]


def load(folder, path, files, key="id", sequence=None, **options):
    """Land files, by name, for a table that is created if need be. Return the worker."""
    if not path.exists():
        Table.create(path, key=key, sequence=sequence, options=AT_ONCE | options)
    for name, content in files.items():
        drop(folder, name, content)
    worker = Landing(folder, path)
    worker.run()
    return worker
