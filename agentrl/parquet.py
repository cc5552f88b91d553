"""Reading Parquet in batches sized by bytes: a file of 1 kB can hold gigabytes of equal rows."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

BATCH_BYTES = 2**26
_FEWEST_ROWS, _MOST_ROWS = 8, 4096


def row_batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    for number in range(file.num_row_groups):
        # No value is larger than its row group, however often that repeats it.
        rows = BATCH_BYTES // max(file.metadata.row_group(number).total_byte_size, 1)
        size = min(max(rows, _FEWEST_ROWS), _MOST_ROWS)
        yield from file.iter_batches(size, [number], use_threads=False)
