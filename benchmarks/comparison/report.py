"""Markdown tables and a chart, from the results that compare.py saves."""

from statistics import median

from .contestants import LOADERD, LOADERD_BLOCKS, LOADERD_UNCACHED, STOCK
from .library_peers import BASELINES
from .turns import FIRST_EPOCH

GB, KIB = 1e9, 1024
OURS = (LOADERD.name, LOADERD_BLOCKS.name)
LANE = 0.18  # of a row: loaderd is drawn above its peers, so that neither hides the other
MARKS = {  # of each peer, the chart shows the best row that has an exact shuffle
    "DataLoader, tuned": (["DataLoader, tuned"], "s", "#e08a1e"),
    "tf.data": (["tf.data"], "^", "#b5179e"),
    "DALI": (["DALI", "DALI, O_DIRECT"], "v", "#4c9a2a"),
    "Grain": (["Grain"], "P", "#8d6e63"),
    "SPDL": (["SPDL", "SPDL, FFmpeg"], "X", "#6b7280"),
    "datasets, tuned": (["datasets, tuned"], ">", "#ca8a04"),
    "tensorstore": (["tensorstore"], "<", "#c2410c"),
    "loaderd": ([LOADERD.name], "o", "#1559c7"),
    "loaderd, first epoch": ([LOADERD.name + FIRST_EPOCH], "o", "#1559c7"),
    "loaderd, no cache": ([LOADERD_UNCACHED.name], "*", "#0b2f6b"),
    "loaderd, block order": ([LOADERD_BLOCKS.name], "D", "#6fb1ff"),
}


def table(heads, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *rows]) + "\n"


def middle(race, name, figure="samples_per_s"):
    return median(turn[figure] for turn in race["turns"][name])


def spread(values):
    """From the least to the greatest, as a share of the median."""
    return (max(values) - min(values)) / median(values)


def baseline(race):
    """The row that the others are held against: the stock DataLoader, or the format's own library."""
    return next((each.name for each in (STOCK, *BASELINES) if each.name in race["turns"]), None)


def race_table(race):
    rows, base = [], baseline(race)
    for name, turns in race["turns"].items():
        rate = middle(race, name)
        rows.append(
            [
                name,
                ", ".join(f"{keyword}={value}" for keyword, value in race["settings"].get(name, {}).items()),
                f"{rate:,.0f}",
                f"{spread([turn['samples_per_s'] for turn in turns]):.0%}",
                f"{rate / middle(race, base):.1f}x" if base else "",
                f"{middle(race, name, 'cpu_us'):,.1f}",
                f"{middle(race, name, 'disk_bytes') / KIB:,.1f}",
            ]
        )
    against = f"Against {_short(base)}" if base else ""
    heads = ["Loader", "Best setting", "Samples/s", "Spread", against, "CPU µs", "Disk KiB"]
    cut_short = {
        name: "was cut short, so the next row includes some of it"
        for name, turns in race["turns"].items()
        if name.endswith(FIRST_EPOCH) and any(turn["samples"] < race["samples"] for turn in turns)
    }
    notes = "".join(f"- {name}: {note}\n" for name, note in (race["absent"] | cut_short | race["failed"]).items())
    return f"### {race['workload']}, {race['mode']}\n\n{table(heads, rows)}\n{notes}".rstrip() + "\n"


def limit_tables(results):
    memcpy, in_memory, beyond = median(results["memcpy"]), [], []
    for race in results["races"]:
        for name in filter(race["turns"].__contains__, OURS):
            label = race["workload"] + name.removeprefix(LOADERD.name)
            rate = middle(race, name)
            delivered, read = rate * race["sample_bytes"], rate * middle(race, name, "disk_bytes")
            if race["mode"] == "in-memory":
                in_memory.append([label, f"{delivered / GB:.2f}", f"{delivered / memcpy:.0%}"])
                continue
            fio = race["fio"][name]
            limit, not_fitting = median(fio), max(0, 1 - middle(race, name, "available_bytes") / race["data_bytes"])
            beyond.append(
                [
                    label,
                    f"{limit / GB:.2f}",
                    f"{spread(fio):.0%}",
                    f"{delivered / GB:.2f} ({delivered / limit:.0%})",
                    f"{read / GB:.2f} ({read / limit:.0%})",
                    f"{read / delivered:.2f}",
                    f"{not_fitting:.2f}",
                ]
            )
    text = f"### loaderd against the limits\n\nmemcpy on all CPUs: {memcpy / GB:.1f} GB/s.\n\n"
    if in_memory:
        text += table(["In memory", "Delivered GB/s", "Of memcpy"], in_memory) + "\n"
    if beyond:
        rates = ["fio GB/s", "Its spread", "Delivered GB/s (of fio)", "Disk GB/s (of fio)"]
        text += table(["Beyond memory", *rates, "Disk bytes over bytes used", "1 - f"], beyond)
    return text


def _short(name):
    return name.partition(",")[0]


def _row_label(race):
    return race["workload"] + ("" if baseline(race) == STOCK.name else f" ({_short(baseline(race))})")


def draw(results, path):
    import matplotlib.pyplot as plt

    panels = {}
    for race in results["races"]:
        if baseline(race):
            panels.setdefault(race["mode"], []).append(race)
    if not panels:
        return
    plt.rcParams.update({"font.size": 9, "svg.hashsalt": "loaderd"})
    heights = [len(races) for races in panels.values()]
    layout = {"figsize": (7.5, 1.6 + 0.36 * sum(heights)), "height_ratios": heights, "layout": "constrained"}
    figure, axes = plt.subplots(len(panels), sharex=True, squeeze=False, **layout)
    legend = {}
    for panel, (mode, races) in zip(axes.flat, panels.items(), strict=True):
        for row, race in enumerate(races):
            for label, (names, marker, colour) in MARKS.items():
                if rates := [middle(race, name) for name in names if name in race["turns"]]:
                    speed = max(rates) / middle(race, baseline(race))
                    style = {"color": colour, "fillstyle": "none" if label.endswith(FIRST_EPOCH) else "full"}
                    lane = row + LANE * (-1 if label.startswith(LOADERD.name) else 1)
                    [legend[label]] = panel.plot(speed, lane, marker, ms=6.5, alpha=0.9, **style)
            if row % 2 == 0:
                panel.axhspan(row - 0.5, row + 0.5, color="#f3f4f6", zorder=0)
        panel.axvline(1, color="black", linewidth=0.8, zorder=1)
        panel.set_title(mode.replace("-", " ").capitalize(), loc="left", fontweight="bold", fontsize=9)
        panel.set_yticks(range(len(races)), [*map(_row_label, races)])
        panel.set(xscale="log", ylim=(len(races) - 0.5, -0.5))
        panel.xaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.xaxis.set_minor_locator(plt.NullLocator())
        panel.grid(axis="x", color="#d9dce1")
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    panel.set_xlabel("Samples a second, against the best stock DataLoader, or the library in brackets")
    labels = [label for label in MARKS if label in legend]
    keys = {"loc": "outside upper center", "ncols": 4, "frameon": False, "handletextpad": 0}
    figure.legend([legend[label] for label in labels], labels, **keys)
    figure.savefig(path, metadata={"Date": None}, facecolor="white")  # opaque, so that it reads on dark pages too
