"""Columns of Parquet and Arrow files, through pyarrow.

Start with `source`, which chooses how a column is served. `parquet` and `arrow` each give it a `column.StoredColumn`,
whose rows come in row groups; Arrow calls those record batches. `row_groups` reads regions of one, and `cells` all of
it for a table.

`parquet_footer`, `parquet_pages` and `thrift` parse Parquet's metadata, and `arrow_messages`, `arrow_batches` and
`flatbuffers` Arrow's. `types` and `shapes` say what a column's values become: arrays, by `buffers`, or else `objects`.
"""

from loaderd.system.extras import require

require("pyarrow", extra="parquet")
