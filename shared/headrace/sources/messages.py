"""What the sources of messages, such as a topic, have in common."""

from headrace.table.core.view import TableView
from headrace.table.write.ingest import IngestPolicy
from headrace.table.write.source import OwnPiece, Source

MESSAGES = "messages"  # Among a source's totals.


class MessageSource(Source[OwnPiece]):
    """A source that counts messages instead of files. It rejects a bad one, and reads on."""

    policy = IngestPolicy(keeps_read_ahead=True)

    def count_messages(self, view: TableView) -> int:
        """Return how many of its messages a table has ever taken."""
        return view.at_latest(lambda: view.state.totals).get(self.name or "", {}).get(MESSAGES, 0)
