"""`loaderd demo`: train on generated data. The model is plain NumPy, so that the demo needs no framework."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np

import loaderd as ld

SHAPE = (128, 64)
CLASSES = 10
NOISE = 8.0  # against class means of size 1: enough that the model has something to learn
LEARNING_RATE = 0.001


@click.command()
@click.option("--samples", type=click.IntRange(100), default=4000, show_default=True, help="Files to generate.")
@click.option("--epochs", type=click.IntRange(1), default=5, show_default=True)
def demo(samples: int, epochs: int) -> None:
    """Make small data, train a model on it through a daemon, and print the statistics."""
    with tempfile.TemporaryDirectory(prefix="loaderd-demo-") as folder:
        click.echo(f"Writing {samples:,} .npy files to {folder}")
        _write_data(Path(folder), samples)
        data = ld.dataset(x=ld.npy("{label}/{id}.npy"), y=ld.column("label", encode=True), root=folder)
        train, held_out = data.split(0.9)
        weights = np.zeros((SHAPE[0] * SHAPE[1], CLASSES), np.float32)
        with (
            ld.Loader(train, 64, True, output=("x", "y"), framework="numpy", address="", distributed=False) as loader,
            ld.Loader(held_out, 64, output=("x", "y"), framework="numpy", address="", distributed=False) as testing,
        ):
            for epoch in range(1, epochs + 1):
                began = time.perf_counter()
                loss = _train_epoch(weights, loader)
                rate = len(train) / (time.perf_counter() - began)
                right = sum(int((_logits(weights, x).argmax(axis=1) == y).sum()) for x, y in testing)
                click.echo(
                    f"epoch {epoch}: loss {loss:.3f}, accuracy {right / len(held_out):.0%}, {rate:,.0f} samples/s"
                )
            click.echo(f"\n{loader.stats()}")


def _write_data(folder: Path, samples: int) -> None:
    random = np.random.default_rng(0)
    means = random.standard_normal((CLASSES, *SHAPE), np.float32)
    for number in range(samples):
        label = number % CLASSES
        (folder / f"class{label}").mkdir(exist_ok=True)
        np.save(folder / f"class{label}/{number}.npy", means[label] + NOISE * random.standard_normal(SHAPE, np.float32))


def _train_epoch(weights: np.ndarray, loader: ld.Loader) -> float:
    """Train softmax regression for one epoch by gradient descent. Returns the mean loss."""
    losses = []
    for x, y in loader:
        logits = _logits(weights, x)
        errors = np.exp(logits - logits.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        losses.append(-np.log(errors[np.arange(len(y)), y] + 1e-9).mean())
        errors[np.arange(len(y)), y] -= 1
        weights -= LEARNING_RATE / len(y) * (x.reshape(len(x), -1).T @ errors)
    return float(np.mean(losses))


def _logits(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    logits: np.ndarray = x.reshape(len(x), -1) @ weights
    return logits
