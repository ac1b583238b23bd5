"""loaderd against DataLoader, tf.data, DALI, Grain and SPDL, on data that this script makes. Run it on an idle machine.

    python benchmarks/compare.py [--workloads npy-files audio] [--modes in-memory] [--peers stock loaderd]
    python benchmarks/compare.py --report results.json [more.json] [--chart chart.svg]

On tar shards, Parquet and Zarr the peers are those formats' own libraries: webdataset, datasets, zarr and tensorstore.

Each peer first tries a few settings and keeps its fastest. Then all take turns, for several rounds, each turn in a
fresh process and from the same page cache: all of the data, or beyond memory as much as leaves the loader some room.
A peer's turn is a span of time. loaderd has caches, so its first epoch, start included, is reported apart from its
later ones. CPU time and disk bytes are the whole machine's, for each sample.

With the defaults it writes 46 GiB. Beyond memory it needs fio, and a machine without swap. SPDL's own decoder of
pictures needs FFmpeg.
"""

import argparse
import json
import os
import platform
import shutil
import sys
import time
from contextlib import closing, nullcontext
from importlib.metadata import distributions
from pathlib import Path

import psutil
from comparison import machine, report
from comparison.contestants import BLOCK_BYTES, CONTESTANTS, LOADERD_BLOCKS
from comparison.library_peers import LIBRARY_PEERS
from comparison.library_workloads import LIBRARY_WORKLOADS
from comparison.turns import Hosts, epochs_turn, timed_turn
from comparison.workloads import DATA, GIB, WORKLOADS

IN_MEMORY, BEYOND_MEMORY = MODES = ("in-memory", "beyond-memory")
CACHED_SHARE = 0.75  # of the memory that is left, at the start of a turn
TRIAL_SHARE = 1 / 3  # of a turn's time, for trying a setting
VERSIONED = ("torch", "tensorflow", "nvidia-dali", "grain", "spdl", "numpy", "h5py", "pyarrow")
VERSIONED += tuple(contestant.peer for contestant in LIBRARY_PEERS)
ALL_WORKLOADS, ALL_CONTESTANTS = WORKLOADS | LIBRARY_WORKLOADS, LIBRARY_PEERS + CONTESTANTS
PEERS = list(dict.fromkeys(contestant.peer for contestant in ALL_CONTESTANTS))


class Race:
    """One workload in one mode."""

    def __init__(self, workload, mode, hosts, options):
        self.workload, self.mode, self.hosts, self.options = workload, mode, hosts, options
        self.files = workload.files()
        self.settings, self.trials, self.turns, self.fio, self.absent, self.failed = {}, {}, {}, {}, {}, {}

    def run(self, contestants):
        self.workload.asks_ahead = self.mode == BEYOND_MEMORY
        assert len(self.workload.declare()) == len(self.workload)  # and loaderd's index is now saved, like the expert's
        able = [each for each in contestants if self.workload.name in each.workloads and self._settings_to_try(each)]
        for contestant in contestants if self.workload.name in WORKLOADS else ():
            if contestant not in LIBRARY_PEERS and all(other.peer != contestant.peer for other in able):
                self.absent[contestant.name.partition(",")[0]] = "has no native reader for this format"
        machine.evict(self.files)
        for contestant in able:
            self._choose_setting(contestant)
        for _ in range(self.options.rounds):
            for contestant in able:
                if contestant.name in self.settings:
                    self._take_turn(contestant)
        machine.evict(self.files)
        return {
            "workload": self.workload.name,
            "mode": self.mode,
            "samples": len(self.workload),
            "sample_bytes": self.workload.sample_bytes,
            "data_bytes": self.workload.sample_bytes * len(self.workload),
            **{part: getattr(self, part) for part in ("settings", "trials", "turns", "fio", "absent", "failed")},
        }

    def _reset_cache(self, contestant):
        its_files = self.workload.files_of(contestant.peer)
        if self.mode == IN_MEMORY:
            machine.cache(its_files)
        else:
            machine.evict(self.files)
            machine.cache(its_files, int(CACHED_SHARE * self.options.left_gib * GIB))

    def _settings_to_try(self, contestant):
        return contestant.in_memory if self.mode == IN_MEMORY else contestant.beyond_memory

    def _choose_setting(self, contestant):
        settings = self._settings_to_try(contestant)
        if len(settings) == 1:
            [self.settings[contestant.name]] = settings
            return
        self._reset_cache(contestant)
        trials = self.trials[contestant.name] = []
        for setting in settings:
            for figures in self._attempt(timed_turn, contestant, setting, TRIAL_SHARE * self.options.seconds).values():
                trials.append((figures["samples_per_s"], setting))
        if trials:
            _, self.settings[contestant.name] = max(trials, key=lambda trial: trial[0])

    def _take_turn(self, contestant):
        is_ours = contestant.peer == "loaderd"
        self._reset_cache(contestant)
        turn = epochs_turn if is_ours else timed_turn
        for row, figures in self._attempt(
            turn, contestant, self.settings[contestant.name], self.options.seconds
        ).items():
            self.turns.setdefault(row, []).append(figures)
        if is_ours and self.mode == BEYOND_MEMORY:
            sizes = [BLOCK_BYTES] if contestant is LOADERD_BLOCKS else self.workload.request_bytes
            file = machine.make_fio_file(self.options.data, self.options.beyond_gib)
            self.fio.setdefault(contestant.name, []).append(machine.fio_rate(file, sizes, self.options.seconds))

    def _attempt(self, turn, contestant, setting, seconds):
        """A failure is reported, and the run goes on."""
        began = time.perf_counter()
        try:
            rows = self.hosts.run(turn, contestant, setting, self.workload, seconds)
        except Exception as error:
            rows, self.failed[contestant.name] = {}, f"failed with {setting}: {error!r}"
        outcome = ", ".join(f"{row['samples_per_s']:,.0f}/s" for row in rows.values()) or self.failed[contestant.name]
        log(f"  {contestant.name} {setting}: {outcome} ({time.perf_counter() - began:.1f} s)")
        return rows


def log(text):
    print(text, file=sys.stderr, flush=True)


def make_data(options):
    """Returns each mode's workloads."""
    kinds, workloads = [ALL_WORKLOADS[name] for name in options.workloads], {}
    if IN_MEMORY in options.modes:
        workloads[IN_MEMORY] = [kind.of_size(options.data, options.gib) for kind in kinds]
    if BEYOND_MEMORY in options.modes and (large := [kind for kind in kinds if kind.request_bytes]):
        workloads[BEYOND_MEMORY] = [kind.of_size(options.data, options.beyond_gib) for kind in large]
        machine.make_fio_file(options.data, options.beyond_gib)
    for workload in (workload for each in workloads.values() for workload in each):
        log(f"data: {workload.root}")
        workload.make()
    return workloads


def load_contestants(hosts, peers):
    """Returns those whose libraries load, and why the others' do not."""
    loaded, missing = [], []
    for contestant in ALL_CONTESTANTS:
        if contestant.peer in peers:
            try:
                hosts.load(contestant.library)
                loaded.append(contestant)
            except ImportError as error:
                missing.append((contestant, f"is not installed ({error})"))
    return loaded, missing


def describe(options):
    return {
        "machine": {"cpus": machine.CPUS, "memory_bytes": psutil.virtual_memory().total, "linux": platform.release()},
        "versions": {"python": platform.python_version()}
        | {each.name: each.version for each in distributions() if each.name.lower().startswith(VERSIONED)},
        "options": {name: getattr(options, name) for name in ("rounds", "seconds", "gib", "beyond_gib", "left_gib")},
    }


def compare(workloads, options):
    results = describe(options) | {"memcpy": [machine.memcpy_rate() for _ in range(options.rounds)], "races": []}
    began = time.perf_counter()
    with closing(Hosts()) as hosts:
        contestants, missing = load_contestants(hosts, options.peers)
        for mode in workloads:
            with machine.memory_limited_to(options.left_gib * GIB) if mode == BEYOND_MEMORY else nullcontext():
                for workload in workloads[mode]:
                    log(f"{workload.name}, {mode} ({(time.perf_counter() - began) / 60:.1f} minutes in)")
                    race = Race(workload, mode, hosts, options).run(contestants)
                    race["absent"] |= {each.name: why for each, why in missing if workload.name in each.workloads}
                    results["races"].append(race)
                    options.results.write_text(json.dumps(results, indent=1) + "\n")
    return results


def merged(paths):
    """A race in a later file replaces the same race in an earlier one."""
    runs = [json.loads(path.read_text()) for path in paths]
    races = {(race["mode"], race["workload"]): race for run in runs for race in run["races"]}
    return runs[0] | {"races": list(races.values())}


def parse_options():
    formatter = type("Formatter", (argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter), {})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(ALL_WORKLOADS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each loader")
    parser.add_argument("--seconds", type=float, default=1.2, help="measured in each turn")
    parser.add_argument("--gib", type=float, default=1, help="a workload's size in memory")
    parser.add_argument("--beyond-gib", type=float, default=4, help="its size beyond memory")
    parser.add_argument("--left-gib", type=float, default=2, help="the memory that is then left")
    parser.add_argument("--data", type=Path, default=DATA, help="on the disk to be measured; kept for later runs")
    parser.add_argument("--data-only", action="store_true", help="make the data, and stop")
    parser.add_argument("--results", type=Path, default="build/benchmark.json", help="where every turn is saved")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file; by default an SVG beside the results")
    parser.add_argument("--report", type=Path, nargs="+", metavar="RESULTS", help="only print and draw these results")
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.gib, options.beyond_gib, options.left_gib) <= 0:
        parser.error("rounds, seconds and sizes must be positive")
    if missing := [str(path) for path in options.report or () if not path.is_file()]:
        parser.error(f"there are no results at {', '.join(missing)}")
    if BEYOND_MEMORY in options.modes and not options.report:
        if psutil.swap_memory().total:
            parser.error("swap would take the ballast that limits memory: run `swapoff -a`, or pass --modes in-memory")
        if not shutil.which("fio"):
            parser.error("fio measures the disk's limit: install it, or pass --modes in-memory")
    return options


def main():
    options = parse_options()
    if options.report:
        results = merged(options.report)
    else:
        options.data = options.data.resolve()
        for folder in options.data, options.results.parent:
            folder.mkdir(parents=True, exist_ok=True)
        cache = options.data / "cache"
        os.environ.update(XDG_CACHE_HOME=str(cache), HF_HOME=str(cache / "huggingface"))
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
        workloads = make_data(options)
        if options.data_only:
            return 0
        results = compare(workloads, options)
    print(*map(report.race_table, results["races"]), report.limit_tables(results), sep="\n")
    report.draw(results, options.chart or (options.report or [options.results])[0].with_suffix(".svg"))
    return int(any(race["failed"] for race in results["races"]))


if __name__ == "__main__":
    sys.exit(main())
