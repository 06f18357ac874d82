"""The cached columns: two Arrow IPC files for each part, one of numbers and one of args text.

Arrays cross to and from Arrow as buffers, because `pa.array` and `to_numpy` import pandas, which
takes longer than reading a cached trace.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from kernelkiln.trace._arrays import Array

COLUMNS = {
    "site": np.int32,
    "start_ns": np.int64,
    "duration_ns": np.int64,
    "lane": np.int32,
    "correlation": np.int64,
}
_EVENTS = pa.schema([(name, pa.from_numpy_dtype(dtype)) for name, dtype in COLUMNS.items()])
_ARGS = pa.schema([("args", pa.large_string())])
_BATCH_BYTES = 2 << 20


def files(stem: Path) -> tuple[Path, Path]:
    return stem.with_suffix(".events.arrow"), stem.with_suffix(".args.arrow")


class ColumnWriter:
    def __init__(self, stem: Path) -> None:
        events, args = files(stem)
        packed = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        self.rows = 0
        self._files = (events.open("wb"), args.open("wb"))
        self._events = pa.ipc.new_file(self._files[0], _EVENTS)
        self._args = pa.ipc.new_file(self._files[1], _ARGS, options=packed)
        self._pending: list[tuple[Array, ...]] = []
        self._text = bytearray()

    def add(self, columns: tuple[Array, ...], args: bytes, sizes: Array) -> None:
        self._pending.append((*columns, sizes))
        self._text += args
        self.rows += len(sizes)
        if len(self._text) > _BATCH_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        for opened in (self._events, self._args, *self._files):
            opened.close()

    def _flush(self) -> None:
        if not self._pending:
            return
        *columns, sizes = (np.concatenate(pieces) for pieces in zip(*self._pending, strict=True))
        arrays = [
            pa.Array.from_buffers(field.type, len(sizes), [None, pa.py_buffer(column)])
            for field, column in zip(_EVENTS, columns, strict=True)
        ]
        self._events.write_batch(pa.RecordBatch.from_arrays(arrays, schema=_EVENTS))
        offsets = np.concatenate(([0], np.cumsum(sizes)))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self._text)]
        text = pa.Array.from_buffers(pa.large_string(), len(sizes), buffers)
        self._args.write_batch(pa.RecordBatch.from_arrays([text], schema=_ARGS))
        self._pending, self._text = [], bytearray()


def _batches(path: Path, fields: list[int]) -> Iterator[pa.RecordBatch]:
    # Read, not mapped: mapped pages would stay resident beside the copy that is made of them.
    with pa.OSFile(str(path)) as file:
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        reader = pa.ipc.open_file(file, options=options, memory_pool=pa.system_memory_pool())
        for index in range(reader.num_record_batches):
            yield reader.get_batch(index)


def read_column(stem: Path, name: str) -> Iterator[Array]:
    for batch in _batches(files(stem)[0], [list(COLUMNS).index(name)]):
        yield np.frombuffer(batch.column(0).buffers()[1], COLUMNS[name], batch.num_rows)


def read_args(stem: Path) -> Iterator[tuple[Array, memoryview]]:
    """For each batch, the text of its rows' args and the offsets that cut it into rows."""
    for batch in _batches(files(stem)[1], [0]):
        _, offsets, text = batch.column(0).buffers()
        yield np.frombuffer(offsets, np.int64, batch.num_rows + 1), memoryview(text)
