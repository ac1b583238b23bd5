"""Documents of log-normal length, as lists of tokens in Parquet or Arrow files."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import loaderd as ld

ROW = 4096  # tokens in a packed row. No document is longer, so that each can be kept whole
MEDIAN_LENGTHS, SIGMA = {"short": 128, "long": 1024}, 1
VOCABULARY = 50_000
FILES, ROW_GROUP = 8, 1000


def draw_lengths(profile, count):
    return np.random.default_rng(0).lognormal(np.log(MEDIAN_LENGTHS[profile]), SIGMA, count).astype(int).clip(1, ROW)


def lengths_for(profile, tokens):
    """Of as many documents as have about that many tokens."""
    return draw_lengths(profile, round(tokens / draw_lengths(profile, 10_000).mean()))


class Documents(NamedTuple):
    folder: Path
    format: str

    def write(self, lengths, dtype="int32"):
        self.folder.mkdir()
        random, vocabulary = np.random.default_rng(0), min(VOCABULARY, np.iinfo(dtype).max)
        for number, part in enumerate(np.array_split(lengths, FILES)):
            tokens = random.integers(vocabulary, size=part.sum(), dtype=dtype)
            table = pa.table({"tokens": pa.ListArray.from_arrays(np.r_[0, part.cumsum()], tokens)})
            path = self.folder / f"{number}.{self.format}"
            if self.format == "parquet":
                pq.write_table(table, path, ROW_GROUP)
            else:
                with pa.ipc.new_file(path, table.schema) as file:
                    file.write_table(table, ROW_GROUP)
        return self

    def declare(self):
        return ld.dataset(tokens=getattr(ld, self.format)(f"{{n}}.{self.format}", "tokens").rows(), root=self.folder)

    def load(self):
        """Every document as an array in memory, without loaderd."""
        documents = []
        for path in sorted(self.folder.iterdir()):
            if self.format == "parquet":
                table = pq.read_table(path)
            else:
                table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
            for chunk in table["tokens"].chunks:
                documents += np.split(chunk.flatten().to_numpy(), np.cumsum(chunk.value_lengths())[:-1])
        return documents
