"""How much padding buckets and packing leave, and how long packing takes."""

import os
import tempfile
import time
from functools import partial

import numpy as np

import loaderd as ld

from .documents import ROW, Documents, draw_lengths
from .measuring import afresh, heading, seconds_since, show, take_turns

BATCH_SIZE, MAX_TOKENS = 64, 4 * ROW
BATCHING = {
    "a plain shuffle": {},
    "bucket_by": {"bucket_by": "tokens"},
    f"bucket_by, max_tokens={MAX_TOKENS}": {"bucket_by": "tokens", "max_tokens": MAX_TOKENS},
}


def padding(data, **keywords):
    """Its share of an epoch's batches."""
    with ld.Loader(data, BATCH_SIZE, shuffle=True, pad=0, framework="numpy", **keywords) as loader:
        tokens, cells = np.sum([(batch["tokens_length"].sum(), batch["tokens"].size) for batch in loader], axis=0)
    return 1 - tokens / cells


def fullness(data):
    with ld.Loader(data.pack(ROW, split=False), BATCH_SIZE, framework="numpy", output="segment_ids") as loader:
        tokens, cells = np.sum([(np.count_nonzero(segments), segments.size) for segments in loader], axis=0)
    return tokens / cells


def report_padding(corpora):
    sources = {profile: documents.declare() for profile, documents in corpora.items()}
    mixture = ld.mix(sources, [7, 3])
    heading(f"Padding in batches of up to {BATCH_SIZE}", *sources, "mixed 7 to 3")
    for name, keywords in BATCHING.items():
        shares = (afresh(padding, data, **keywords) for data in (*sources.values(), mixture))
        show(name, *shares, form=".1%", target=keywords and "under 5%")
    shares = (afresh(fullness, data) for data in sources.values())
    show(f"how full rows of {ROW} are with split=False", *shares, "", form=".2%", target="99%")


def first_batch_s(data):
    """With no scan saved."""
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        began = time.perf_counter()
        with ld.Loader(data, 1, shuffle=True, framework="numpy") as loader:
            next(iter(loader))
            return seconds_since(began)


def report_planning(folder, options):
    """Tokens are single bytes here, to save disk space: only their number matters."""
    data = Documents(folder / "many", "arrow").write(draw_lengths("short", options.documents), "int8").declare()
    kinds = {"not packed": data, "with cuts": data.pack(ROW), "whole": data.pack(ROW, split=False)}
    calls = {name: partial(first_batch_s, each) for name, each in kinds.items()}
    indexing, *packing = map(np.median, take_turns(calls, options.rounds).values())
    heading(f"Packing {options.documents:,} short documents", *kinds)
    show("first batch, s", indexing, *packing, form=".2f")
    show("beyond indexing, s", "", *(each - indexing for each in packing), form=".2f", target="under 15")
