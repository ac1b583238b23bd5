"""ld.keras, by the samples that reach a real model. `make test-integrations` runs this file on every backend."""

import io
import itertools
import mmap
import warnings
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import loaderd as ld
from support import numbered, wait_until
from system.machines import in_fresh_process

pytestmark = pytest.mark.filterwarnings(
    "error:Keras takes fewer",
    "error:.*num_workers=0",
    "ignore:Your input ran out",
    "ignore:__array__ implementation:DeprecationWarning",
)

COUNT, BATCH, STEPS = 22, 4, 6
EVERY_SAMPLE_ONCE = [1] * COUNT


class Tally(keras.metrics.Metric):
    """Each target's total weight in an epoch, and the place at which it came. It works in compiled graphs too."""

    def __init__(self):
        super().__init__()
        self.totals, self.places = (self.add_variable((COUNT,), "zeros") for _ in range(2))

    def update_state(self, y_true, y_pred, sample_weight=None):
        seen = keras.ops.one_hot(keras.ops.cast(keras.ops.reshape(y_true, (-1,)), "int32"), COUNT)
        places = keras.ops.sum(self.totals) + keras.ops.cumsum(keras.ops.sum(seen, axis=1))
        weights = 1.0 if sample_weight is None else keras.ops.reshape(sample_weight, (-1, 1))
        self.places.assign_add(keras.ops.sum(seen * keras.ops.reshape(places, (-1, 1)), axis=0))
        self.totals.assign_add(keras.ops.sum(seen * weights, axis=0))

    def result(self):
        return {"totals": self.totals * 1, "places": self.places * 1}


def model_of(*layers):
    """It predicts the largest element of a sample, which is its number."""
    scale = keras.layers.Dense(1, kernel_initializer="ones")
    largest = keras.layers.Lambda(lambda x: keras.ops.max(x, axis=1, keepdims=True), output_shape=(1,))
    model = keras.Sequential([*layers, largest, scale])
    model.compile(keras.optimizers.SGD(0.0), "mse", weighted_metrics=[Tally()])
    return model


def fit(data, model=None, **keywords):
    history = (model or model_of()).fit(data, verbose=0, **keywords).history
    return {name: [keras.ops.convert_to_numpy(value).tolist() for value in history[name]] for name in history}


def orders_in(history):
    return [np.argsort(places).tolist() for places in history["places"]]


def loader_orders(dataset, shuffle, epochs):
    with ld.Loader(dataset, COUNT, shuffle, seed=1, output="y", framework="numpy", num_workers=0) as loader:
        return [next(iter(loader)).tolist() for _ in range(epochs)]


@pytest.fixture
def dataset(tmp_path):
    return numbered(tmp_path, COUNT)


@pytest.fixture
def feed(dataset, address):
    feeds = []

    def make(source=dataset, batch_size=BATCH, **keywords):
        where = {"address": address} if isinstance(source, ld.Dataset) and "transform" not in keywords else {}
        feeds.append(ld.keras(source, batch_size, **{"output": ("x", "y"), "seed": 1, **where, **keywords}))
        return feeds[-1]

    yield make
    for made in feeds:
        made.close()


@pytest.mark.parametrize("keras_shuffles", [True, False])
def test_fit_sees_the_loaders_epochs_and_validates_on_every_sample(dataset, feed, keras_shuffles):
    history = fit(feed(shuffle=True), epochs=3, validation_data=feed(), shuffle=keras_shuffles)
    assert history["totals"] == history["val_totals"] == [EVERY_SAMPLE_ONCE] * 3
    assert history["loss"] == history["val_loss"] == [0] * 3, "inputs and targets do not match"
    assert orders_in(history) == loader_orders(dataset, True, 3)
    assert len({tuple(order) for order in orders_in(history)}) == 3


@pytest.mark.parametrize("kind", ["mixture", "weights", "buckets"])
def test_fit_follows_a_mixture_weights_and_buckets(dataset, feed, kind):
    if kind == "mixture":
        dataset = ld.mix([dataset.subset(range(5)), dataset.subset(range(5, COUNT))], [1, 1])
    options = {"weights": {"weights": range(COUNT)}, "buckets": {"bucket_by": range(COUNT), "max_tokens": 45}}
    keywords = {"shuffle": True, "seed": 1} | options.get(kind, {})
    history = fit(feed(dataset, **keywords), epochs=2)
    with ld.Loader(dataset, BATCH, output="y", framework="numpy", num_workers=0, **keywords) as loader:
        assert history["totals"] == [np.bincount(np.concatenate(list(loader)), None, COUNT).tolist() for _ in range(2)]


def test_epochs_that_differ_in_length_all_take_the_first_ones_steps(dataset, feed):
    keywords = {"weights": range(COUNT), "bucket_by": range(COUNT), "max_tokens": 45, "seed": 1}
    with ld.Loader(dataset, BATCH, output="y", framework="numpy", num_workers=0, **keywords) as loader:
        epochs = [list(loader) for _ in range(4)]
    steps = len(epochs[0])
    assert min(map(len, epochs)) < steps
    expected = [np.bincount(np.concatenate((epoch * 2)[:steps]), None, COUNT).tolist() for epoch in epochs]
    assert fit(feed(**keywords), epochs=4)["totals"] == expected


def test_fit_on_unshuffled_data_sees_every_sample(feed):
    assert fit(feed(), epochs=2)["totals"] == [EVERY_SAMPLE_ONCE] * 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_evaluate_counts_every_sample(feed, shuffle):
    model, data = model_of(), feed(shuffle=shuffle)
    for _ in range(2):
        totals = model.evaluate(data, verbose=0, return_dict=True)["totals"]
        assert keras.ops.convert_to_numpy(totals).tolist() == EVERY_SAMPLE_ONCE


@pytest.mark.parametrize("output", ["x", ("x",), ("x", "y")])
def test_predictions_stay_aligned(feed, output):
    model, data = model_of(), feed(output=output)
    assert model.predict(data, steps=2, verbose=0).ravel().tolist() == list(range(2 * BATCH))
    for _ in range(2):
        assert model.predict(data, verbose=0).ravel().tolist() == list(range(COUNT))


def test_sample_weights(feed):
    data = feed(shuffle=True, output=("x", "y", "w"), transform=lambda sample: sample | {"w": sample["x"][0] + 1})
    assert fit(data, epochs=2)["totals"] == [list(range(1, COUNT + 1))] * 2


def test_class_weights(feed):
    history = fit(feed(shuffle=True), epochs=2, class_weight={number: number + 1 for number in range(COUNT)})
    assert history["totals"] == [list(range(1, COUNT + 1))] * 2


@pytest.mark.parametrize("lengths", [[3] * 8 + list(range(4, 18)), [2, 5] * 4 + list(range(4, 18))])
def test_padded_batches_may_outgrow_the_probes(tmp_path, feed, lengths):
    for number, length in enumerate(lengths):
        np.save(tmp_path / f"clip_{number}.npy", np.full((length, 3), number, "float32"))
    clips = ld.dataset(x=ld.npy("clip_{n}.npy"), y=ld.column("n", encode=False, dtype="int64"), root=tmp_path)
    # Dense is built from the probes, and needs the last axis to stay fixed.
    model = model_of(keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(3, kernel_initializer="identity"))
    history = fit(feed(clips, pad=-1), model, epochs=2)
    assert history["totals"] == [EVERY_SAMPLE_ONCE] * 2 and history["loss"] == [0, 0]
    assert model.predict(feed(clips, pad={"x": -1}, output="x"), verbose=0).ravel().tolist() == list(range(COUNT))


def test_the_padded_axis_may_be_the_last(tmp_path, feed):
    for number, length in enumerate([2, 5] * 4 + list(range(4, 18))):
        np.save(tmp_path / f"mel_{number}.npy", np.full((3, length), number, "float32"))
    mels = feed(ld.dataset(x=ld.npy("mel_{n}.npy"), root=tmp_path), pad=-1, output="x")
    model = model_of(keras.layers.GlobalMaxPooling1D("channels_first"))
    assert model.predict(mels, verbose=0).ravel().tolist() == list(range(COUNT))


def test_rounded_batches_may_outgrow_the_probes(tmp_path, feed):
    for number, length in enumerate([8] * 8 + list(range(4, 18))):
        np.save(tmp_path / f"clip_{number}.npy", np.full((length, 3), number, "float32"))
    clips = feed(ld.dataset(x=ld.npy("clip_{n}.npy"), root=tmp_path), pad=-1, pad_multiple=8, output="x")
    assert clips[1].shape[1] % 8 == 0
    model = model_of(keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(3, kernel_initializer="identity"))
    assert model.predict(clips, verbose=0).ravel().tolist() == list(range(COUNT))


def test_joined_fields_beside_padded_ones(tmp_path, feed):
    class FirstRows(keras.Model):
        def call(self, inputs):
            rows, offsets = inputs
            assert rows.shape[1] == 3
            return keras.ops.take(rows[:, 0], offsets[:-1])

    for number, length in enumerate([3] * 8 + list(range(4, 18))):
        np.save(tmp_path / f"clip_{number}.npy", np.full((length, 3), number, "float32"))
    clips = ld.dataset(x=ld.npy("clip_{n}.npy"), root=tmp_path)
    data = feed(clips, pad=-1, ragged={"x": "concat"}, output=(("x", "x_offsets"),))
    assert FirstRows().predict(data, verbose=0).tolist() == list(range(COUNT))


def test_keras_may_not_shard_as_well(feed, monkeypatch):
    sharding = SimpleNamespace(auto_shard_dataset=True, num_data_shards=2)
    monkeypatch.setattr(keras.distribution, "distribution", lambda: sharding)
    with pytest.raises(ValueError, match="auto_shard_dataset=False"):
        feed(shuffle=True).on_epoch_begin()


def test_initial_epoch_continues_the_orders(dataset, feed):
    model, data, resumed, expected = model_of(), feed(shuffle=True), feed(shuffle=True), loader_orders(dataset, True, 4)
    fit(data, model, epochs=2)
    assert orders_in(fit(data, model, initial_epoch=2, epochs=4)) == expected[2:]
    resumed.set_epoch(2)
    assert orders_in(fit(resumed, initial_epoch=2, epochs=4)) == expected[2:]


def test_a_generator_function_is_called_again_once_it_ends(feed):
    def samples():
        for number in range(COUNT):
            yield {"x": np.full(2, number, "float32"), "y": number}

    model, data = model_of(), feed(samples, steps=STEPS)
    assert orders_in(fit(data, model, epochs=2)) == [list(range(COUNT))] * 2
    assert model.predict(data, verbose=0).ravel().tolist() == list(range(COUNT))
    with pytest.raises(ld.LoaderError, match="ended after 6 of an epoch's 7 batches"):
        list(feed(samples, steps=STEPS + 1))
    with pytest.raises(TypeError, match="Pass steps="):
        feed(samples)


def batch_of(numbers):
    numbers = np.array(numbers, "float32")
    return numbers[:, None], numbers


def counting(count=None):
    """Batches of two numbers, which wrap around at COUNT."""
    for first in itertools.islice(itertools.count(0, 2), count):
        yield batch_of([first % COUNT, first % COUNT + 1])


def samples_in(history, name="totals"):
    return [np.flatnonzero(totals).tolist() for totals in history[name]]


def epoch_of(data):
    data.on_epoch_begin()
    firsts = [int(data[number][1][0]) for number in range(len(data))]
    data.on_epoch_end()
    return firsts


@pytest.mark.parametrize("make", [lambda: counting, counting], ids=["function", "object"])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_endless_generator_goes_on_across_epochs(feed, make, num_workers):
    data, held_out = (feed(make(), None, steps=3, output=None, num_workers=num_workers) for _ in range(2))
    history = fit(data, model := model_of(), epochs=2, validation_data=held_out)
    assert samples_in(history) == samples_in(history, "val_totals") == [[*range(6)], [*range(6, 12)]]
    assert samples_in(fit(data, model, steps_per_epoch=3)) == [[*range(12, 18)]]


@pytest.mark.parametrize(
    ("batches", "steps", "expected"),
    [(3, 2, [[0, 2], [0, 2]]), (5, 3, [[0, 2, 4], [6, 8, 0], [2, 4, 6], [0, 2, 4]]), (None, 1, [[0], [2], [4]])],
    ids=["a last batch to spare", "an end inside an epoch", "one step"],
)
def test_epochs_need_not_line_up_with_a_generators_end(feed, batches, steps, expected):
    data = feed(lambda: counting(batches), None, steps=steps, output=None, num_workers=0)
    assert [epoch_of(data) for _ in expected] == expected


@pytest.mark.parametrize("steps", [1, 2])
def test_a_probe_is_not_taken_for_an_epoch_as_short(feed, steps):
    data = feed(counting, None, steps=steps, output=None, num_workers=0)
    assert samples_in(fit(data, epochs=2)) == [[*range(2 * steps)], [*range(2 * steps, 4 * steps)]]
    assert model_of().predict(data, verbose=0).ravel().tolist() == [*range(4 * steps, 6 * steps)]


def endless():
    return (batch_of([number]) for number in itertools.count())


@pytest.mark.parametrize("make", [lambda: endless, endless], ids=["function", "object"])
@pytest.mark.parametrize("steps", [1, 6])
def test_a_generator_goes_on_when_keras_takes_fewer_steps(feed, make, steps):
    model, data = model_of(), feed(make(), None, steps=50, output=None, num_workers=0)
    seen = [int(row) for _ in range(3) for row in model.predict(data, steps=steps, verbose=0).ravel()]
    if keras.backend.backend() == "tensorflow":  # it drops what it has read ahead
        assert seen[:steps] == [*range(steps)] and seen == sorted(set(seen))
    else:
        assert seen == [*range(3 * steps)]


def test_a_generator_goes_on_under_steps_per_epoch_and_validation_steps(feed):
    data, held_out = (feed(counting, None, steps=50, output=None, num_workers=0) for _ in range(2))
    history = fit(data, epochs=3, steps_per_epoch=2, validation_data=held_out, validation_steps=1)
    assert samples_in(history) == [[*range(first, first + 4)] for first in (0, 4, 8)]
    if keras.backend.backend() != "tensorflow":
        assert samples_in(history, "val_totals") == [[0, 1], [2, 3], [4, 5]]


class Curriculum:
    def __init__(self):
        self.config, self.weights = {"level": 0, "loss": 0}, np.zeros(1)
        self.shared = np.frombuffer(mmap.mmap(-1, 8))

    def batches(self, count=None):
        for _ in itertools.islice(itertools.count(), count):
            yield batch_of([self.config["level"] + self.weights[0] + self.shared[0]])


@pytest.mark.parametrize(
    ("make", "change", "name"),
    [
        (lambda course: course.batches, lambda course: course.config.update(level=1), r"config\['level'\]"),
        (lambda course: course.batches(), lambda course: course.weights.fill(1), "self.weights"),
    ],
)
def test_a_change_that_a_generators_worker_cannot_see_is_warned_of_once(feed, make, change, name):
    data = feed(make(course := Curriculum()), None, steps=2, output=None)
    assert epoch_of(data) == [0, 0]
    change(course)
    with pytest.warns(UserWarning, match=f"{name} has changed.*num_workers=0") as warned:
        assert epoch_of(data) == epoch_of(data) == [0, 0]
    assert len(warned) == 1


def test_a_change_that_it_sees_or_never_reads_is_not(feed):
    course = Curriculum()
    here, restarted, going_on = (
        feed(source, None, steps=2, output=None, num_workers=workers)
        for source, workers in ((course.batches, 0), (lambda: course.batches(2), 1), (course.batches, 1))
    )
    assert epoch_of(here) == epoch_of(restarted) == epoch_of(going_on) == [0, 0]
    course.config["loss"], course.shared[0] = 5, 1
    assert [epoch_of(going_on) for _ in range(4)][-1] == [1, 1]
    course.config["level"] = 2
    assert epoch_of(here) == epoch_of(restarted) == [3, 3]


def test_looking_at_a_generators_batches_uses_up_none(feed):
    data = feed(counting, None, steps=6, output=None)
    for first in (0, 12):
        assert [data[number][1][0] for number in (5, 0, 4)] == [(first + step) % COUNT for step in (10, 0, 8)]
        assert epoch_of(data) == [(first + step) % COUNT for step in range(0, 12, 2)]


def test_a_generator_object_that_ends_says_so(feed):
    data = feed(counting(3), None, steps=2, output=None)
    assert epoch_of(data) == [0, 2]
    with pytest.raises(ld.LoaderError, match="ended after 1 of an epoch's 2 batches.*pass the function"):
        epoch_of(data)
    with pytest.raises(TypeError, match="only by fork"):
        feed(counting(), None, steps=2, multiprocessing_context="spawn")


def test_an_endless_sampler_goes_on_too(feed):
    class Endless:
        def __iter__(self):
            return itertools.cycle(range(COUNT))

    data = feed(sampler=Endless(), steps=2)
    assert [epoch_of(data) for _ in range(2)] == [[0, 4], [8, 12]]


class Rotating(keras.utils.PyDataset):
    """Each hook moves it on to other samples."""

    num_batches = 2

    def __init__(self):
        super().__init__()
        self.first, self.calls = 0, []

    def __getitem__(self, number):
        return batch_of([(self.first + 2 * number + row) % COUNT for row in range(2)])

    def on_epoch_begin(self):
        self.first, self.calls = self.first + 1, [*self.calls, "begin"]

    def on_epoch_end(self):
        self.first, self.calls = self.first + 3, [*self.calls, "end"]


@pytest.mark.parametrize("keywords", [{"num_workers": 0}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_py_datasets_hooks_run_as_under_keras(feed, keywords):
    ours, theirs = Rotating(), Rotating()
    history = fit(feed(ours, None, output=None, shuffle=True, **keywords), epochs=3)
    assert history["totals"] == fit(theirs, epochs=3)["totals"] and ours.calls == theirs.calls


class Stateful(keras.utils.PyDataset):
    num_batches = 3

    def __init__(self):
        super().__init__()
        self.place, self.calls, self.cache, self.lazy = 0, 0, {}, None
        self.batches, self.left, self.file = counting(), [*range(COUNT)], io.BytesIO(bytes(range(COUNT)))
        self.reader, self.rng = Reader(), np.random.default_rng(0)


class Reader:
    place = 0

    def take(self):
        start, self.place = self.place, self.place + 1
        return batch_of([start])


def stateful(getitem, **methods):
    return type("Mine", (Stateful,), {"__getitem__": getitem, **methods})()


def moving_on(self, index):
    if index >= self.num_batches:
        raise IndexError(index)
    self.place += 1
    return batch_of([self.place])


def starting_late(self, index):
    self.lazy = self.lazy or counting()
    return next(self.lazy)


def drawing(self, index):
    self.calls += 1
    if self.lazy is None:
        self.lazy = np.arange(COUNT)
    return batch_of(np.random.choice(self.lazy, 2))


def caching(self, index):
    self.calls += 1
    return self.cache.setdefault(index, batch_of([index, self.calls]))


def test_a_py_dataset_that_keeps_its_own_place_goes_on_as_under_keras(feed):
    ours = feed(stateful(moving_on), None, output=None, shuffle=True)
    assert fit(ours, epochs=2)["totals"] == fit(stateful(moving_on), epochs=2)["totals"]


@pytest.mark.parametrize(
    "getitem",
    [
        moving_on,
        starting_late,
        lambda self, _: next(self.batches),
        lambda self, _: self.reader.take(),
        lambda self, _: batch_of([self.left.pop()]),
        lambda self, _: batch_of([*self.file.read(1)]),
    ],
)
def test_workers_for_such_a_py_dataset_are_warned_of(feed, getitem):
    with pytest.warns(UserWarning, match="Mine.__getitem__ seems to ignore its index.*num_workers=0"):
        feed(stateful(getitem), None, output=None, num_workers=1)


@pytest.mark.parametrize("getitem", [drawing, caching])
def test_a_counter_a_cache_and_a_hooks_generator_are_harmless(feed, getitem):
    dataset = stateful(getitem, on_epoch_end=lambda self: self.rng.shuffle(self.left))
    with warnings.catch_warnings(action="error"):
        data = feed(dataset, None, output=None)
    assert len(epoch_of(data)) == 3 and not dataset.calls, "it did not run in workers"


def test_a_generator_object_that_workers_draw_from_is_warned_of(feed):
    with pytest.warns(UserWarning, match="^Mine.rng is a random generator object") as warned:
        feed(stateful(lambda self, _: self.draw(), draw=lambda self: self.rng.random()), None, output=None)
    assert [warning.filename for warning in warned] == [__file__]


def test_a_hook_may_change_the_length(feed):
    class Growing(Rotating):
        def __len__(self):
            return 1 + self.calls.count("end")

    data = feed(Growing(), None, output=None, num_workers=0)
    assert [epoch_of(data) for _ in range(2)] == [[1], [5, 7]]


def test_an_endless_py_dataset_goes_on(feed):
    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, number):
            return batch_of([number])

    data = feed(Endless(), None, steps=2, output=None, num_workers=0)
    assert [epoch_of(data) for _ in range(2)] == [[0, 1], [2, 3]]
    Endless.on_epoch_end = lambda self: None
    with pytest.raises(TypeError, match="would not see what its on_epoch_end does"):
        feed(Endless(), None, steps=2)


def test_a_py_dataset_is_not_batched_twice_in_silence(feed):
    with pytest.raises(TypeError, match="second batch axis. Pass batch_size=None"):
        ld.Loader(Rotating(), sampler=[0], framework="numpy")
    with pytest.warns(UserWarning, match="second batch axis"):
        feed(Rotating(), output=None, num_workers=0)


def test_a_generator_may_nest_its_inputs(feed):
    first, second = keras.Input((1,)), keras.Input((1,))
    model = keras.Model([first, second], first + second)
    data = feed(lambda: (((x, 2 * x), y) for x, y in counting()), None, steps=2, output=None, num_workers=0)
    assert model.predict(data, verbose=0).ravel().tolist() == [0, 3, 6, 9]


def test_steps_per_epoch_may_be_the_length(dataset, feed):
    history = fit(feed(shuffle=True), epochs=3, steps_per_epoch=STEPS, validation_data=feed(), validation_steps=2)
    assert orders_in(history) == loader_orders(dataset, True, 3)
    assert history["val_totals"] == [[1] * 2 * BATCH + [0] * (COUNT - 2 * BATCH)] * 3


@pytest.mark.parametrize("steps", [2, COUNT // BATCH])
def test_fewer_steps_per_epoch_are_warned_of(feed, steps):
    with pytest.warns(UserWarning, match="Leave out steps_per_epoch"):
        fit(feed(shuffle=True), epochs=2, steps_per_epoch=steps)


def test_steps_makes_shorter_epochs(dataset, feed):
    totals = fit(feed(shuffle=True, steps=3), epochs=2)["totals"]
    expected = [sorted(order[: 3 * BATCH]) for order in loader_orders(dataset, True, 2)]
    assert [np.flatnonzero(total).tolist() for total in totals] == expected


def test_batches_can_be_looked_at_without_using_up_an_epoch(dataset, feed):
    data, [order] = feed(shuffle=True), loader_orders(dataset, True, 1)
    assert (data[-1][1].tolist(), data[np.int64(1)][1].tolist()) == (order[20:], order[4:8])
    assert orders_in(fit(data)) == [order]
    with pytest.raises(IndexError):
        data[STEPS]


def test_a_loop_of_ones_own_gets_new_orders(dataset, feed):
    data = feed(shuffle=True)
    for order in loader_orders(dataset, True, 3):
        assert [number for _, y in data for number in y.tolist()] == order
        data.on_epoch_end()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"device": "cpu"}, TypeError, "device"),
        ({"framework": "torch"}, TypeError, "framework"),
        ({"output": ("x", "x", "y", "y")}, ValueError, "nest the inputs"),
        ({"workers": 2}, TypeError, "num_workers="),
        ({"on_error": "skip", "equal_steps": False}, ValueError, "every batch"),
        ({"steps": 0}, ValueError, "steps"),
        ({"steps": STEPS + 1}, ValueError, "only 6 batches"),
        ({"rank": 0, "world_size": 8, "drop_last": True}, ValueError, "no batches"),
    ],
)
def test_wrong_arguments_are_refused_at_once(feed, keywords, error, message):
    with pytest.raises(error, match=message):
        feed(**keywords)


class Numbers(keras.utils.PyDataset):
    """Every sample once, in batches."""

    epochs = 0

    def __len__(self):
        return STEPS

    def __getitem__(self, number):
        numbers = np.arange(COUNT, dtype="float32")[number * BATCH :][:BATCH, None]
        return numbers, numbers

    def on_epoch_end(self):
        self.epochs += 1


def test_a_watched_py_dataset_trains_as_it_did():
    watched, plain = ld.watch(Numbers()), Numbers()
    assert fit(watched, epochs=2)["totals"] == fit(plain, epochs=2)["totals"] == [EVERY_SAMPLE_ONCE] * 2
    assert (len(watched), watched.epochs) == (STEPS, plain.epochs) and watched.stats().samples >= 2 * COUNT


def check_pools():
    for use_multiprocessing in (False, True):
        watched = ld.watch(Numbers(workers=2, use_multiprocessing=use_multiprocessing))
        assert fit(watched, shuffle=False)["totals"] == [EVERY_SAMPLE_ONCE]
        wait_until(lambda stats=watched.stats: stats().samples >= COUNT)  # timings may come through a pipe
        assert watched.stats().bytes_used == 8 * watched.stats().samples


def test_so_it_does_in_threads_and_processes():
    in_fresh_process(check_pools)  # Keras never closes its pools' queues


def test_so_does_a_watched_generator():
    watched = ld.watch(Numbers()[number] for number in range(STEPS))
    assert fit(watched, shuffle=False)["totals"] == [EVERY_SAMPLE_ONCE] and watched.stats().samples == COUNT


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="its batches are torch's")
def test_so_does_a_watched_data_loader():
    from torch.utils.data import DataLoader

    watched = ld.watch(DataLoader([(np.float32([number]),) * 2 for number in range(COUNT)], BATCH))
    assert fit(watched, epochs=2, shuffle=False)["totals"] == [EVERY_SAMPLE_ONCE] * 2
    assert watched.stats().samples >= 2 * COUNT
