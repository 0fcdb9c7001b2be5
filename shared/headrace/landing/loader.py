"""Loading logged files into the table, once and in order: the position commits with the rows."""

from collections import Counter
from collections.abc import Callable, Sequence

from headrace.errors import InvalidInput
from headrace.inputs.source import ReadSettings, commit_sized
from headrace.landing.folder import FilePosition, LandingFolder
from headrace.landing.pieces import Fate, Piece, read_pieces
from headrace.table.writer import PositionMoved, Progress, Write, Writer


class Loader:
    def __init__(self, folder: LandingFolder, writer: Writer, settings: ReadSettings) -> None:
        self._folder, self._writer, self._settings = folder, writer, settings

    def load(self, should_pause: Callable[[], bool] = lambda: False) -> int:
        """Load until nothing is left, or until asked to pause. Return the number of commits."""
        folder = self._folder
        commits = 0
        folder.log.catch_up()
        while (position := folder.position()).batch < len(folder.log.batches):
            settings = self._settings.for_table(
                folder.store.snapshot.schema, folder.store.definition.roles
            )
            pieces = read_pieces(
                folder.storage, folder.log.batches[position.batch], position, settings
            )
            for group in commit_sized(pieces, lambda piece: piece.batch, settings):
                try:
                    position = self._commit(group, position)
                except PositionMoved:
                    break
                commits += 1
                if should_pause():
                    return commits
                if position != group[-1].end:  # A file was set aside, so pass over its rest.
                    break
        return commits

    def _commit(self, pieces: Sequence[Piece], start: FilePosition) -> FilePosition:
        """Commit the pieces, or as many as can be. Return the position that was reached."""
        pieces = _without_abandoned(pieces, start)
        counts = Counter(f"files_{piece.fate}" for piece in pieces if piece.next is None)
        progress = Progress(
            source=self._folder.source,
            start=() if start == FilePosition() else start,
            end=pieces[-1].end,
            counts=counts,
        )
        batches = [piece.batch for piece in pieces]
        try:
            self._writer.write(Write(batches=batches, rejects_bad_rows=True, progress=progress))
        except InvalidInput as error:
            if len(pieces) == 1:
                piece, reason = pieces[0], str(error)
                named = reason if piece.file.path in reason else f"{piece.file.path}: {reason}"
                return self._commit([piece.set_aside(named)], start)
            # Halve the group until the file that the table cannot take stands alone.
            first, second = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
            reached = self._commit(first, start)
            return self._commit(second, reached) if reached == first[-1].end else reached
        return pieces[-1].end


def _without_abandoned(pieces: Sequence[Piece], start: FilePosition) -> list[Piece]:
    """Of a file that is set aside, write nothing more, and say so if a part is written already."""
    abandoned = {piece.position for piece in pieces if piece.fate is not Fate.LOADED}
    return [
        piece.noting_partial_load(start) if piece.position in abandoned else piece
        for piece in pieces
        if piece.position not in abandoned or piece.fate is not Fate.LOADED
    ]
