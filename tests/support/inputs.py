from headrace.inputs.formats.input_file import InputFile, Offset, ReadSettings
from headrace.inputs.formats.readers import read_chunks
from headrace.storage.storage import Storage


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
