"""Some messages as batches, with each of Debezium's truncates as a batch by itself."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from headrace.errors import InvalidInput, InvalidUsage
from headrace.inputs.batch import Batch, Reject
from headrace.inputs.fit.conform import conform
from headrace.inputs.formats.debezium.events import unsupported
from headrace.inputs.formats.debezium.truncates import as_truncate
from headrace.inputs.formats.input_file import InputFile, ReadSettings
from headrace.inputs.formats.json_records import DIGITS_KEPT, parse_lines
from headrace.inputs.values.arrays import Mask
from headrace.sources.kafka.decoding.completing import Completion
from headrace.sources.kafka.decoding.tombstones import are_deletes, are_repeats, just_before
from headrace.sources.kafka.decoding.values import Values, read_values
from headrace.sources.kafka.messages import Messages
from headrace.sources.kafka.registry import registry_at
from headrace.sources.kafka.settings import Topic
from headrace.storage.storage import Storage

_STRAYS_MAX = 100  # So many messages in a row that cannot be taken are no strays, but a mistake.
_SEARCHED_MAX = 5000
_UNORDERED = (
    "It is a truncate, whose place among the other partitions' events is unknown, so it is not "
    "applied; use a sequence such as source.lsn, or a topic with one partition."
)


class Decoder:
    """Reads one topic's messages for one table, as that is just now."""

    def __init__(
        self, topic: Topic, partitions: int, storage: Storage, settings: ReadSettings
    ) -> None:
        settings = replace(settings, has_plain_rows=True)
        self._topic, self._partitions, self._settings = topic, partitions, settings
        self._registry = registry_at(settings.options.schema_registry)
        self._file = InputFile(
            storage=storage, path="", size=0, origin=topic.origin, settings=settings
        )
        self._schema = settings.schema  # Of a new table, what its first rows make.
        self._context: Sequence[Messages] = ()

    @property
    def may_have_deletes(self) -> bool:
        """Whether a value can delete its key, as an event can."""
        options = self._settings.options
        return bool(
            self._settings.format == "debezium" or options.schema_registry or options.delete_when
        )

    def note_context(self, *context: Messages) -> None:
        """Keep the next messages and those before them, wherever their batches are cut."""
        self._context = context

    def batches(self, messages: Messages) -> Iterator[tuple[Batch, int]]:
        """Yield each with the number of messages that it and the earlier ones stand for."""
        start, most = 0, len(messages)
        while True:
            rest = messages.between(start, start + most)
            try:
                found = list(self._cut_at_truncates(rest, {}))
            except InvalidInput:
                most = _SEARCHED_MAX  # Each search decodes them several times.
                refused, count = self.refusals(rest.between(0, most))
                found = list(self._cut_at_truncates(rest.between(0, count), refused))
            yield from ((batch, start + count) for batch, count in found)
            if (start := start + found[-1][1]) == len(messages):
                return

    def _cut_at_truncates(
        self, messages: Messages, refused: Mapping[int, str]
    ) -> Iterator[tuple[Batch, int]]:
        def between(start: int, stop: int) -> Batch:
            own = {n - start: why for n, why in refused.items() if start <= n < stop}
            return self.batch(messages.between(start, stop), own)

        completion, start = self._completion(messages, refused), 0
        self._check_is_readable(completion)
        for number, truncate in self._truncates(completion):
            if number > start:
                yield between(start, number), number
            yield truncate, (start := number + 1)
        yield between(start, len(messages)) if start else _batch(completion), len(messages)

    def batch(self, messages: Messages, refused: Mapping[int, str] | None = None) -> Batch:
        return _batch(self._completion(messages, refused or {}))

    def refusals(self, messages: Messages) -> tuple[dict[int, str], int]:
        """Find the messages that spoil any batch. Return how many first ones then make a batch."""
        refused: dict[int, str] = {}
        waiting, count = [np.arange(len(messages))], len(messages)
        while waiting:
            if (error := self._fault(messages.take(rows := waiting.pop()), {})) and len(rows) > 1:
                waiting += np.array_split(rows, 2)[::-1]
            elif error:
                refused[int(rows[0])] = str(error).replace(self._topic.origin, "It")
                if len(refused) < _STRAYS_MAX:
                    continue
                if (count := int(rows[0]) + 1) > len(refused):
                    break
                raise InvalidUsage(
                    f"The table can take none of {len(refused)} messages, so it reads no further "
                    f"unless 'headrace seek' moves it on. {error}"
                )
        while count > 1 and self._fault(
            messages.between(0, count), {n: why for n, why in refused.items() if n < count}
        ):
            count //= 2
        return {n: why for n, why in refused.items() if n < count}, count

    def _fault(self, messages: Messages, refused: Mapping[int, str]) -> InvalidInput | None:
        try:
            conform([self.batch(messages, refused)], self._settings.schema, self._settings.roles)
        except InvalidInput as error:
            return error
        return None

    def _completion(self, messages: Messages, refused: Mapping[int, str]) -> Completion:
        values = read_values(messages.values, self._file, self._registry, refused)
        tombstones = values.tombstones
        if len(tombstones) and self.may_have_deletes:
            tombstones = tombstones[~self._are_repeats(messages, values)]
        return Completion.of(
            self._topic, messages, values, self._settings, self._registry, tombstones, self._schema
        )

    def _are_repeats(self, messages: Messages, values: Values) -> Mask:
        earlier = just_before(self._context or [messages], messages, values.tombstones)
        theirs = Values()
        with suppress(InvalidInput):
            theirs = read_values(earlier.values, self._file, self._registry, {})
        both = [replace(each, values=pa.nulls(len(each))) for each in (earlier, messages)]
        deletes = [
            are_deletes(theirs.parts, len(earlier)),
            are_deletes(values.parts, len(messages)),
        ]
        tombstones = np.concatenate([theirs.tombstones, len(earlier) + values.tombstones])
        found = are_repeats(Messages.joined(both), np.concatenate(deletes), tombstones)
        return found[len(theirs.tombstones) :]

    def _check_is_readable(self, completion: Completion) -> None:
        """Stop at a wrong format or a misspelt key, rather than reject the whole topic."""
        values, settings = completion.values, self._settings
        rejects: Sequence[Reject] = ()
        if not self._schema:
            changes = conform([_batch(completion)], settings.schema, settings.roles)
            is_row = (
                ~changes.deletes
                if changes.left_out is None
                else ~changes.deletes | changes.left_out
            )
            rejects = () if is_row.any() or changes.filtered else changes.rejects
            self._schema = changes.rows.schema if len(is_row) else self._schema
        elif len(values.foreign) >= _STRAYS_MAX and not values.parts:
            rejects = list(map(completion.place, values.foreign))
        if rejects and not all(reject.reason == unsupported("t") for reject in rejects):
            count = "its message" if len(rejects) == 1 else f"any of {len(rejects):,} messages"
            raise InvalidUsage(
                f"The table cannot take {count}, so it reads no further. {rejects[0]}"
            )

    def _truncates(self, completion: Completion) -> Iterator[tuple[int, Batch]]:
        unparsed = (reject for part in completion.values.parts for reject in part.unparsed)
        found = (reject for reject in unparsed if reject.reason == unsupported("t"))
        for reject in sorted(found, key=lambda reject: reject.line or 0):
            (parsed,) = parse_lines(reject.record.encode(), 0, DIGITS_KEPT)
            if (batch := as_truncate(self._file, parsed)) and (event := batch.truncation):
                record = completion.place(replace(batch.unparsed[0], line=reject.line))
                event = replace(event, record=record)
                if self._partitions > 1 and event.sequence is None:
                    event = replace(event, refusal=lambda learned: _UNORDERED)
                time_ms = int(completion.messages.times[reject.line or 0])
                yield (
                    reject.line or 0,
                    replace(
                        batch,
                        truncation=event,
                        unparsed=[record],
                        modified_us=1000 * time_ms if time_ms >= 0 else None,
                    ),
                )


def _batch(completion: Completion) -> Batch:
    values = completion.values
    size = sum(part.size for part in values.parts) + completion.messages.size
    size += sum(len(reject.record) + 200 for reject in (*values.rejects, *values.foreign))
    return Batch(
        rows=pa.table({}), origin=completion.topic.origin, text_bytes=size, settle=completion
    )
