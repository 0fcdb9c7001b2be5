"""The ways in to a topic. Kafka's client is imported only once it is known to be there."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from headrace.inputs.formats.input_file import ReadSettings
from headrace.sources.kafka.settings import Topic, declare_topic
from headrace.table.core.view import TableView

if TYPE_CHECKING:
    from headrace.sources.kafka.position import Sought
    from headrace.sources.kafka.source import TopicSource


def open_topic(topic: Topic, view: TableView, format: str) -> "TopicSource":
    declare_topic(topic.url, mode=topic.mode, format=format)
    from headrace.sources.kafka.source import TopicSource

    return TopicSource(topic, view, ReadSettings(format=format))


def open_checked(topic: Topic, view: TableView, format: str, *, once: bool) -> "TopicSource":
    """Raise if the table cannot read it. With `once`, the source ends where the topic does now."""
    source = open_topic(topic, view, format)
    if once:
        source.topic = replace(topic, until=list(source.look().ends))
    source.try_first_piece()
    return source


def open_once(locations: Sequence[str], view: TableView, settings: ReadSettings) -> "TopicSource":
    """Open a topic for `load`. One that has been read as patches stays so."""
    topic = Topic(url=locations[0], mode="patch" if settings.mode == "patch" else None)
    return open_checked(topic, view, settings.format, once=True)


def seek_topic(
    view: TableView, url: str, to: object, *, force: bool, how_to_force: str
) -> "Sought":
    topic = declare_topic(url)
    from headrace.sources.kafka.position import seek

    return seek(view, topic, to, force=force, how_to_force=how_to_force)
