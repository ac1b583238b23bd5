"""Columns of Parquet and Arrow files, through pyarrow.

Start at `source.py`, which chooses how a column is served. `parquet.py` and `arrow.py` each give it a `Column`, whose
rows come in row groups; Arrow calls those record batches.
"""

from loaderd.system.extras import require

require("pyarrow", extra="parquet")
