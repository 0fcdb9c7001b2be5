from headrace.delta.storage import Storage
from headrace.inputs.formats import read_chunks
from headrace.inputs.source import InputFile, Offset, ReadSettings


def chunks_of(path, start=None, **settings):
    file = InputFile(
        storage=Storage(path.parent),
        path=path.name,
        size=path.stat().st_size,
        origin=path.name,
        settings=ReadSettings(**settings),
    )
    return list(read_chunks(file, start or Offset()))


def records_of(chunks):
    return [record for chunk in chunks for record in chunk.batch.rows.to_pylist()]


def rejects_of(chunks):
    return sorted(
        (reject.line, reject.record) for chunk in chunks for reject in chunk.batch.unparsed
    )
