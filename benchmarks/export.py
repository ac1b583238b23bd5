"""Export audio clips of mixed lengths through a small model: does the rate hold, and does memory stay flat?

python benchmarks/export.py [--samples 200000] [--folder DIR]
"""

import argparse
import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import soundfile
import torch

import loaderd as ld

RATE, HOP = 16_000, 160
CLIPS_A_SPEAKER = 1000
WARM_SAMPLES = 1000
SPANS = 5


def make_clips(folder, count):
    """Clips of 50 to 150 ms. Every speaker has the same ones, hard-linked so that they take little room."""
    random = np.random.default_rng(0)
    originals = [folder / f".{number}.wav" for number in range(CLIPS_A_SPEAKER)]
    for original in originals:
        # As floats they need no decoding, which would hide a slowing export.
        soundfile.write(original, random.uniform(-1, 1, random.integers(RATE // 20, RATE * 3 // 20)), RATE, "FLOAT")
    for number in range(count):
        speaker, clip = divmod(number, CLIPS_A_SPEAKER)
        if not clip:
            (folder / str(speaker)).mkdir()
        os.link(originals[clip], folder / str(speaker) / f"{clip}.wav")


def clips_in(folder, count):
    if not folder.exists():
        (draft := folder.with_suffix(f".{os.getpid()}")).mkdir(parents=True)
        make_clips(draft, count)
        draft.rename(folder)
    wave = ld.audio("{speaker}/{clip}.wav", rate=RATE, mono=True)
    return ld.dataset(wave=wave, speaker=ld.column("speaker", encode=True), path=ld.path("wave"), root=folder)


class Features:
    """The batch_fn. It notes the time and the memory of this process and its workers as it goes."""

    def __init__(self, count):
        self.model = torch.nn.Sequential(torch.nn.Conv1d(1, 32, HOP, HOP), torch.nn.GELU(), torch.nn.Conv1d(32, 16, 1))
        self.due = np.linspace(WARM_SAMPLES, count, SPANS + 1).tolist()
        self.samples, self.marks = 0, []

    @torch.inference_mode()
    def __call__(self, batch):
        self.samples += len(batch["path"])
        if self.samples >= self.due[0]:
            del self.due[0]
            own = psutil.Process()
            others = sum(child.memory_info().rss for child in own.children(recursive=True))
            self.marks.append((self.samples, time.perf_counter(), own.memory_info().rss, others))
        return {
            "features": self.model(batch["wave"][:, None]).transpose(1, 2),
            "features_length": batch["wave_length"] // HOP,
            "speaker": batch["speaker"],
            "path": batch["path"],
        }


def measure(folder, out, count):
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    torch.set_num_threads(1)
    features = Features(count)
    with ld.Loader(clips_in(folder / f"clips-{count}", count), 100, pad=0) as loader:
        ld.export(loader, out, features)

    print(f"{'samples':>19} {'a second':>9} {'caller MiB':>11} {'daemon and workers MiB':>23}")
    for (first, began, *_), (last, ended, own, others) in pairwise(features.marks):
        print(f"{first:>8,} - {last:>8,} {(last - first) / (ended - began):>9,.0f} {own >> 20:>11} {others >> 20:>23}")

    began = time.perf_counter()
    with ld.Loader(ld.exported(out), 100, True, pad=0) as loader:
        opened = time.perf_counter()
        paths = {path for batch in loader for path in batch["path"]}
        rate = count / (time.perf_counter() - opened)
    assert len(paths) == count == loader.stats().samples
    print(f"read back, each sample once: indexed in {opened - began:.1f} s, then {rate:,.0f} a second, shuffled")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--folder", help="an existing folder that keeps the clips and their index for later runs")
    arguments = parser.parse_args()
    if arguments.samples < 2 * WARM_SAMPLES:
        parser.error(f"--samples must be at least {2 * WARM_SAMPLES}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        measure(Path(arguments.folder or temporary), Path(temporary, "features"), arguments.samples)
