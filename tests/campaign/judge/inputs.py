"""What each source has given a table, and how much of it a position stands for.

A cell is a range of hashes that no stripe has ever divided. Each source has one cursor for each.
`take` yields the name and the operations of all that a position has newly passed.
"""

import json

from campaign.tables import PARTITIONS


class InboxCursor:
    """The cells of a table share `lost`: the pushes that one was asked about before it read them.

    Its answer binds the others, which may still find such a push on a master that was cut off.
    """

    def __init__(self, producer, entries, lost):
        self._producer, self._lost, self._read, self._done = producer, lost, set(), set()
        self._unread = {}
        for (era, time), entry in sorted(entries.items(), reverse=True):
            self._unread.setdefault(era, []).append((time, *entry))

    def take(self, position):
        for era, last in sorted(zip(position[::2], position[1::2], strict=True)):
            while (unread := self._unread.get(era)) and unread[-1][0] <= last:
                _, push, is_question = unread.pop()
                number = self._producer.numbers[push]
                if is_question:
                    self._lost |= {push} - self._read
                    continue
                self._read.add(push)
                if push not in self._lost and number not in self._done:
                    self._done.add(number)
                    yield number, [self._producer.pushes[number]]


class FolderCursor:
    def __init__(self, uploader, folder, mode):
        batches = sorted(folder.glob("_headrace/landing/*/0*.json"), reverse=True)
        self._files, self._mode = uploader.files, mode
        self._unread = [
            ([int(batch.stem), number], file[0])
            for batch in batches
            for number, file in reversed([*enumerate(json.loads(batch.read_text())["files"])])
        ]

    def take(self, position):
        while self._unread and self._unread[-1][0] < position[:2]:
            name = self._unread.pop()[1]
            yield name, [(self._mode, self._files[name])]


class TopicCursor:
    def __init__(self, messages):
        self._messages, self._offsets = messages, [0] * PARTITIONS

    def take(self, position):
        for partition, end in enumerate(position[3:]):
            assert self._offsets[partition] <= end <= len(self._messages[partition]), position
            for offset in range(self._offsets[partition], end):
                yield (partition, offset), [self._messages[partition][offset]]
            self._offsets[partition] = end


class DatabaseCursor:
    def __init__(self, changes):
        self._unread = changes[::-1]

    def take(self, position):
        while self._unread and has_passed(position, change := self._unread[-1]):
            self._unread.pop()
            yield change[1:3], change.operations


def has_passed(position, change):
    *_, lsn, ordinal = position
    return change.end_lsn <= lsn or (change.after_lsn <= lsn and change.ordinal < ordinal)
