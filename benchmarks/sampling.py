"""What do mixtures, length buckets and packing cost, and how good are their orders?

    python benchmarks/sampling.py [--only mixture padding planning rows resuming] [--rounds 3] [--format parquet]

Every figure is taken in a fresh process, with the data in the page cache. Those that are compared take turns, and each
is the median of the rounds. `rows` and `resuming` need Grain. The data takes 3 GB in a temporary folder.
"""

import argparse
import os
import tempfile
from pathlib import Path

from orders import lengths, mixture, packed_rows
from orders.documents import MEDIAN_LENGTHS, Documents, lengths_for

PARTS = ["mixture", "padding", "planning", "rows", "resuming"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="measured in each turn, after a warm-up")
    parser.add_argument("--sources", type=int, default=1000, help="of the mixture")
    parser.add_argument("--size", type=int, default=10**12, help="of the mixture")
    parser.add_argument("--world", type=int, default=64, help="the largest world size in which shares are counted")
    parser.add_argument("--documents", type=int, default=10_000_000, help="whose packing is planned")
    parser.add_argument("--tokens", type=int, default=32_000_000, help="in each of the corpora that are read")
    parser.add_argument("--format", choices=["parquet", "arrow"], default="parquet", help="of those corpora")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"], folder = name, Path(name)
        corpora = {
            profile: Documents(folder / profile, options.format).write(lengths_for(profile, options.tokens))
            for profile in MEDIAN_LENGTHS
        }
        if "mixture" in options.only:
            mixture.report(folder, options)
        if "padding" in options.only:
            lengths.report_padding(corpora)
        if "rows" in options.only:
            packed_rows.report_rates(folder, corpora, options)
        if "resuming" in options.only:
            packed_rows.report_resuming(corpora["long"], options)
        if "planning" in options.only:  # last, since the kernel is long busy with writing its files
            lengths.report_planning(folder, options)


if __name__ == "__main__":
    main()
