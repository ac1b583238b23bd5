"""The Sources of Parquet and Arrow files against pyarrow, and the way in which each kind of column is served."""

import numpy as np
import pyarrow as pa
import pytest

from formats.columns import assert_rows, expected_rows, pick, random_column, rows_of, write_arrow, write_parquet


def write_randomly(random, folder, table, *, for_parquet):
    """Write a table with random options and row groups. Returns the path, and pyarrow's reading of it."""
    groups = np.diff([0, *sorted(random.integers(len(table) + 1, size=random.integers(4))), len(table)]).tolist()
    if not for_parquet:
        options = {"stream": random.random() < 0.5, "compression": pick(random, [None, None, "lz4", "zstd"])}
        write_arrow(folder / "t.arrow", table, groups, **options)
        return folder / "t.arrow", table
    options = {
        "compression": pick(random, ["none"] * 5 + ["snappy", "gzip", "brotli", "lz4", "zstd"]),
        "data_page_version": pick(random, ["1.0", "2.0"]),
        "data_page_size": pick(random, [80, 2**20]),  # with less, pyarrow cannot read its own files
        "dictionary_pagesize_limit": pick(random, [30, 2**20]),
        "write_batch_size": pick(random, [3, 1024]),
    }
    flags = ["use_dictionary", "write_statistics", "write_page_checksum", "use_compliant_nested_type"]
    write_parquet(folder / "t.parquet", table, groups, **options, **{flag: random.random() < 0.5 for flag in flags})
    return folder / "t.parquet", table


@pytest.mark.parametrize("for_parquet", [True, False], ids=["parquet", "arrow"])
def test_random_columns_have_the_values_that_were_written(tmp_path, for_parquet):
    for seed in range(150):
        random = np.random.default_rng(seed)
        rows, nulls = pick(random, [0, 1, 9, 40]), random.random() < 0.6
        table = pa.table({name: random_column(random, rows, nulls=nulls, for_parquet=for_parquet) for name in "wxy"})
        path, table = write_randomly(random, tmp_path, table, for_parquet=for_parquet)
        assert_rows(rows_of(path, "x"), expected_rows(table["x"]))
        if pa.types.is_struct(table["y"].type):
            assert_rows(rows_of(path, "y", "b.c"), [row and row["b.c"] for row in expected_rows(table["y"])])
