"""A truncate that a user asks for."""

from headrace.inputs.truncates import truncating_batch
from headrace.table.core.result import WriteResult
from headrace.table.journals import idempotency
from headrace.table.standalone import StandaloneWriter
from headrace.table.write.write import Write


def truncate(
    standalone: StandaloneWriter, sequence: object = None, idempotency_key: str | None = None
) -> WriteResult:
    """Take out every row or, given a sequence, every row that is no newer."""
    if idempotency_key is not None:
        idempotency.check_key(idempotency_key)
    batch = truncating_batch(sequence)
    return standalone.write(Write(batches=[batch], idempotency_key=idempotency_key))
