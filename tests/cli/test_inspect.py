"""`loaderd inspect` prints a declaration that pairs the right values. Every value holds its sample's number."""

import gzip
import os
import pickle
import re
import sys

import h5py
import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from PIL import Image

import loaderd as ld
from cli.inspecting import NAMES, NUMBERS, filled, inspect, numbers_of, only_batch, paint, pasted, rows, save
from loaderd.cli import main
from loaderd_client import progress


@pytest.mark.parametrize("ids", [NUMBERS, NAMES, [f"{n // 4}_{n % 4:03}" for n in NUMBERS]], ids=["0", "ash", "0_000"])
@pytest.mark.parametrize(
    ("patterns", "shapes"),
    [
        (("x/x_{}.npy", "y/y_{}.npy"), {"x": (5, 3), "y": (5, 2)}),
        (("pose/{}.npy", "speech/{}.npy"), {"pose": (5, 3), "speech": (5, 2)}),
        (("noisy/{}.npy", "clean/{}.npy"), {"noisy": (5, 3), "clean": (5, 3)}),
        (("{}-dry.npy", "{}-wet.npy"), {"dry": (5, 3), "wet": (5, 3)}),
        (("mel_{}.npy", "pitch_{}.npy"), {"mel": (5, 3), "pitch": ()}),
        (("{}/scan.npy", "{}/outline.npy"), {"scan": (5, 3), "outline": (5, 3)}),
        (("images/{}.bmp", "masks/{}.png"), {"images": (4, 4, 3), "masks": (4, 4, 3)}),
    ],
)
def test_a_file_for_each_sample_and_field(tmp_path, patterns, shapes, ids):
    for number, name in enumerate(ids):
        for pattern, shape in zip(patterns, shapes.values(), strict=True):
            save(tmp_path / pattern.format(name), filled(number, *shape))
    assert numbers_of(pasted(inspect(tmp_path)), shapes) == NUMBERS


@pytest.mark.parametrize("keys", [NUMBERS, NAMES])
@pytest.mark.parametrize(("fields", "channels"), [(("noisy", "clean"), (4, 1)), (("dim", "lit"), (2, 2))])
def test_hdf5_with_a_dataset_for_each_sample(tmp_path, keys, fields, channels):
    for part in range(3):
        for field, count in zip(fields, channels, strict=True):
            content = {str(key): filled(part * 12 + at, count, 3, 3) for at, key in enumerate(keys)}
            save(tmp_path / f"train_{field}_{part}.h5", content)
    shapes = {field: (count, 3, 3) for field, count in zip(fields, channels, strict=True)}
    assert numbers_of(pasted(inspect(tmp_path)), shapes) == list(range(36))


@pytest.mark.parametrize(
    "patterns",
    [("spectra_{}.npy", "kind_{}.npy"), ("spectra/{}.npy", "kind/{}.npy"), ("{}.spectra.npy", "{}.kind.npy")],
)
def test_shards_are_cut_into_rows(tmp_path, patterns):
    for part, numbers in enumerate(np.array_split(np.arange(50), 3)):
        save(tmp_path / patterns[0].format(part), rows(numbers, 4))
        save(tmp_path / patterns[1].format(part), numbers)
    assert numbers_of(pasted(inspect(tmp_path)), {"spectra": (4,), "kind": ()}) == list(range(50))


@pytest.mark.parametrize("extension", [".npz", ".h5", ".pt", ".safetensors", ".pkl", ""])
@pytest.mark.parametrize("files", [1, 2, 12])
def test_containers_of_rows_or_of_one_sample(tmp_path, extension, files):
    for part, numbers in enumerate(np.array_split(np.arange(12), files)):
        a, b = (filled(part, 3, 2), np.array(part)) if files == 12 else (rows(numbers, 3, 2), numbers)
        save(tmp_path / f"item{part}{extension}", {"signal": a, "class": b})
    path = tmp_path / f"item0{extension}" if files == 1 else tmp_path
    assert numbers_of(pasted(inspect(path)), {"signal": (3, 2), "class_": ()}) == NUMBERS


@pytest.mark.parametrize(
    ("content", "shapes"),
    [
        ({b"data": rows(NUMBERS, 4), b"labels": NUMBERS, b"mean": filled(0, 4)}, {"data": (4,), "labels": ()}),
        ([{"x": filled(n, 4), "y": n} for n in NUMBERS], {"x": (4,), "y": ()}),
        ((rows(NUMBERS, 4), np.arange(12)), {"field_0": (4,), "field_1": ()}),
        ({"train": {"x": rows(NUMBERS, 4), "y": NUMBERS}, "test": {"x": rows([9] * 20, 4)}}, {"x": (4,), "y": ()}),
    ],
)
def test_structures_inside_a_pickle(tmp_path, content, shapes):
    save(tmp_path / "all.pkl", content)
    assert numbers_of(pasted(inspect(tmp_path)), shapes) == NUMBERS


def test_training_data_is_not_mixed_with_held_out_data_or_strays(tmp_path):
    for number in NUMBERS:
        for field in "xy":
            save(tmp_path / f"train/{field}_{number}.npy", filled(number, 2))
            save(tmp_path / f"val/{field}_{number}.npy", filled(-1, 2))
    save(tmp_path / "train/mean.npy", filled(-1, 2))
    output = inspect(tmp_path)
    assert numbers_of(pasted(output), {"x": (2,), "y": (2,)}) == NUMBERS
    assert re.search(r"# Left out: .*val/x_\{id\}.npy", output)


@pytest.mark.parametrize("stem", ["{n}", "{label}.{n}"])
@pytest.mark.parametrize("has_notes", [False, True])
def test_image_folders_are_labels(tmp_path, stem, has_notes):
    for code, label in enumerate(["ant", "bee", "wasp"]):
        for n in range(4):
            name = stem.format(label=label, n=n) + (".png", ".bmp")[n % 2]
            save(tmp_path / "train" / label / name, filled(code, 4, 4, 3))
            save(tmp_path / "test" / label / name, filled(99, 4, 4, 3))
        if has_notes:
            (tmp_path / "train" / label / "notes.txt").write_text("no image")
    assert numbers_of(pasted(inspect(tmp_path)), {"image": (4, 4, 3), "label": ()}) == sorted([0, 1, 2] * 4)


@pytest.mark.parametrize("in_one_file", [False, True])
def test_robot_episodes_become_steps(tmp_path, in_one_file):
    episodes = [
        {"actions": rows(steps, 7), "obs/joints": rows(steps, 7), "obs/camera": rows(steps, 4, 4, 3)}
        for steps in np.array_split(np.arange(40), 3)
    ]
    if in_one_file:
        content = {f"data/demo_{n}/{key}": value for n, own in enumerate(episodes) for key, value in own.items()}
        save(tmp_path / "demos.hdf5", content | {"mask/keep": np.arange(2)})
    else:
        for number, episode in enumerate(episodes):
            save(tmp_path / f"episode_{number}.hdf5", episode)
    shapes = {"actions": (7,), "obs_joints": (7,), "obs_camera": (4, 4, 3)}
    assert numbers_of(pasted(inspect(tmp_path)), shapes) == list(range(40))


@pytest.mark.parametrize("cell", ["mel/take_{}.npy", "take_{}.npy", "take_{}", "{}"])
def test_a_table_names_the_files(tmp_path, cell):
    for number in NUMBERS:
        save(tmp_path / f"mel/take_{100 + number}.npy", filled(number, 3))
    listed = [7, 3, 11, 0, 5, 2]
    lines = [f"{n};{cell.format(100 + n)};{n}.0;{'ab'[n % 2]};00{n}" for n in listed]
    (tmp_path / "list.csv").write_text("\n".join(["count;take name;score;voice;code", *lines]))
    for path in (tmp_path, tmp_path / "list.csv"):
        found = [(s["x"][0], s["count"], s["score"], s["voice"], s["code"]) for s in pasted(inspect(path))]
        assert found == [(n, n, n, n % 2, f"00{n}") for n in listed]


@pytest.mark.parametrize("has_table", [False, True])
def test_mixed_audio_makes_batches(tmp_path, has_table):
    names = [f"voice{n % 3}/clip_{n}.{'flac' if n % 4 else 'wav'}" for n in NUMBERS]
    for n, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        rate = (8000, 8000, 16000)[n % 3]
        soundfile.write(tmp_path / name, filled(n / 16, rate // 10 + n, 1 + n % 2), rate)
    if has_table:
        (tmp_path / "clips.csv").write_text("file,label\n" + "".join(f"{name},{n}\n" for n, name in enumerate(names)))
    output = inspect(tmp_path)
    assert "8,000 or 16,000 Hz" in output
    assert "pad=0" in output
    (batch,) = ld.Loader(pasted(output), 12, pad=0, num_workers=0, framework="numpy")
    heard = (batch["wave"][:, 400] * 16).round().astype(int)
    assert sorted(heard) == NUMBERS
    assert batch["label"].tolist() == (heard if has_table else heard % 3).tolist()


def test_one_odd_type_is_shown_and_cast(tmp_path):
    for number in NUMBERS:
        save(tmp_path / f"{number}.npy", filled(number, 2).astype("f8" if number == 5 else "f4"))
    output = inspect(tmp_path)
    assert "float32 or float64 (2,)" in output
    assert {sample["x"].dtype for sample in pasted(output)} == {np.dtype("f8")}


@pytest.mark.parametrize(("chunks", "cost"), [((1, 64, 64), None), ((50, 8, 8), "800.0 KiB"), (None, None)])
def test_costly_chunks_get_a_warning(tmp_path, chunks, cost):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=rows(range(100), 64, 64), chunks=chunks)
    output = inspect(tmp_path / "a.h5")
    assert f"x: float32 (100, 64, 64), {f'chunks of {chunks}' if chunks else 'plain bytes'}" in output
    assert re.findall(r"warning: a shuffled row of 16.0 KiB costs (.+) of chunks", output) == [cost] * bool(cost)


def test_broken_files_are_listed_with_their_causes(tmp_path):
    for number in NUMBERS:
        save(tmp_path / f"x_{number}.npy", filled(number, 50))
    os.truncate(tmp_path / "x_0.npy", 200)
    (tmp_path / "x_1.npy").write_bytes(b"")
    (tmp_path / "x_2.npy").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "x_12.npy").symlink_to("gone")
    os.mkfifo(tmp_path / "x_13.npy")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "._x_3.npy").write_bytes(b"\x00\x05\x16\x07")
    output = inspect(tmp_path)
    assert "Broken (5):" in output
    for number, cause in {0: "truncated", 1: "empty", 2: "Git LFS", 12: "link to gone", 13: "regular file"}.items():
        assert re.search(rf"x_{number}\.npy: .*{cause}", output)
    (batch,) = ld.Loader(pasted(output), 14, on_error="skip", num_workers=0, framework="numpy")
    assert batch["x"][:, 0].tolist() == NUMBERS[3:]


@pytest.mark.parametrize(("fault", "reason"), [("partner", "no partner"), ("rows", "has 19"), ("cut", "truncated")])
def test_an_unsound_declaration_is_not_offered(tmp_path, fault, reason):
    for part in range(4):
        save(tmp_path / f"x_{part}.npy", rows(range(20), 4))
        save(tmp_path / f"y_{part}.npy", np.arange(19 if (fault, part) == ("rows", 2) else 20))
    if fault == "partner":
        (tmp_path / "y_2.npy").unlink()
    if fault == "cut":
        os.truncate(tmp_path / "y_2.npy", 150)
    output = inspect(tmp_path)
    assert "No sound declaration" in output
    assert re.search(f"It fails: .*{reason}", output)
    assert "import loaderd" not in output


def test_a_folder_without_data(tmp_path):
    (tmp_path / "tokens.bin").write_bytes(b"1234")
    output = inspect(tmp_path)
    assert "Not read: 1 .bin" in output
    assert "No sound declaration" in output
    assert CliRunner().invoke(main, ["inspect", str(tmp_path / "absent")]).exit_code == 2


def test_pickled_code_is_reported_and_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(tmp_path / "a.pkl", {"x": rows(NUMBERS, 2), "extra": MakesFolder()})
    output = inspect(tmp_path)
    assert re.search("key 'extra': .*trust=True", output)
    assert numbers_of(pasted(output), {"x": (2,)}) == NUMBERS
    assert not (tmp_path / "ran").exists()


def test_containers_that_hold_themselves(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["again"], file["nowhere"] = rows(NUMBERS, 2), file["/"], h5py.SoftLink("/absent")
    assert "x: float32 (12, 2)" in inspect(tmp_path)


@pytest.mark.parametrize("text", ["{id}", "}{", "'\"", "\\", "a\nb", "\x1b[31m", "\udcff", "~", "@", "é ü", "*"])
def test_odd_names_stay_text(tmp_path, text):
    root, key = tmp_path / f"root{text}", text.replace("\udcff", "")
    for number in NUMBERS:
        save(root / text / f"{text}_{number}.h5", {f"{key}x": filled(number, 2), f"{key}y": number})
    output = inspect(root)
    assert all(line.isprintable() for line in output.split("\n"))
    samples = [list(sample.values()) for sample in pasted(output)]
    assert [(x[0], y) for x, y in samples] == [(number, number) for number in NUMBERS]


def test_a_long_scan_shows_progress_apart_from_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("COLUMNS", raising=False)  # the bar is cut to that width
    monkeypatch.setattr(progress, "QUIET_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)  # it shows only on a terminal
    for number in NUMBERS:
        save(tmp_path / f"{number}.npy", filled(number, 2))
    main(["inspect", str(tmp_path)], standalone_mode=False)
    printed = capsys.readouterr()
    assert "/12" in printed.err
    assert "/12" not in printed.out.replace(str(tmp_path), "")


def test_compressed_pickles_are_read(tmp_path):
    for n in NUMBERS:
        (tmp_path / f"{n}.pkl.gz").write_bytes(gzip.compress(pickle.dumps({"x": filled(n, 3), "y": n})))
    (tmp_path / "source.tar.gz").touch()
    output = inspect(tmp_path)
    assert "Not read: 1 .gz" in output
    assert numbers_of(pasted(output), {"x": (3,), "y": ()}) == NUMBERS


def test_a_table_may_have_a_title(tmp_path):
    for n, name in enumerate(NAMES):
        save(tmp_path / f"{name}.npy", filled(n, 3))
    lines = ["Trees of 2024;", "", "tree;y", *(f"{name};{n}" for n, name in enumerate(NAMES))]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    assert numbers_of(pasted(inspect(tmp_path)), {"x": (3,), "y": ()}) == NUMBERS


@pytest.mark.parametrize(("header", "name"), [("id|text|normal\n", "text"), ("", "column_2")])
def test_a_corpus_keeps_its_rows_and_its_quotation_marks(tmp_path, header, name):
    texts = ["Well, yes, it is, now", '"It is late.', "Between", 'Go home."']
    for n in range(len(texts)):
        save(tmp_path / f"mel/LJ-{n}.npy", filled(n, 3))
    (tmp_path / "metadata.csv").write_text(header + "".join(f"LJ-{n}|{t}|{t}\n" for n, t in enumerate(texts)))
    assert [(sample["x"][0], sample[name]) for sample in pasted(inspect(tmp_path))] == list(enumerate(texts))


def test_masks_get_a_note_that_gives_their_classes(tmp_path):
    (tmp_path / "masks").mkdir()
    for n in NUMBERS:
        save(tmp_path / f"images/{n}.png", filled(n, 2, 2, 3))
        Image.new("L", (2, 2), n).save(tmp_path / f"masks/{n}.png")
    output = inspect(tmp_path)
    assert 'give its field mode="P"' in output
    edited = output.replace('("masks/{id}.png")', '("masks/{id}.png", mode="P")')
    assert numbers_of(pasted(edited), {"images": (2, 2, 3), "masks": (2, 2, 1)}) == NUMBERS


CLASSES = ["n01440764", "n01443537", "n02102040"]
AUGMENTED = ".random_resized_crop(224).random_flip().channels_first()"


@pytest.mark.parametrize(
    ("extensions", "has_notes"), [([".JPEG"], False), ([".jpg", ".png"], False), ([".jpg", ".png"], True)]
)
def test_a_folder_of_photos_is_cropped_and_keeps_its_class_names(tmp_path, extensions, has_notes):
    for code, label in enumerate(CLASSES):
        for n in range(3):
            extension = extensions[bool(code and n) % len(extensions)]  # the first class has only one kind
            paint(tmp_path / f"train/{label}/{label}_{n}{extension}", 50 * code, (70 + n, 30 + code))
            paint(tmp_path / f"val/{label}/{label}_{n}{extension}", 50 * code)
        if has_notes:
            (tmp_path / f"train/{label}/notes.txt").write_text("no image")
    output = inspect(tmp_path)
    assert re.search(r'ld.image\("train/{label}/{name}\.[\w*]+"\)' + re.escape(AUGMENTED), output)
    assert "Left out: val/{label}/{name}" in output
    assert sorted(set(pasted(output).column("label"))) == CLASSES
    held_out = inspect(tmp_path / "val")
    assert ").center_crop(224, resize=256).channels_first()," in held_out
    for batch in map(only_batch, (output, held_out)):
        assert batch["image"].shape == (9, 3, 224, 224)
        assert sorted(batch["label"]) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
        assert (batch["image"].mean(axis=(1, 2, 3)) / 50).round().tolist() == batch["label"].tolist()


@pytest.mark.parametrize("extension", [".npy", ".png"])
def test_class_names_lose_only_what_tells_them_from_other_folders(tmp_path, extension):
    for folder in ("a/class_1", "a/class_2", "b/train_ant", "b/train_bee", "b/val_ant", "b/val_bee"):
        for n in range(3):
            save(tmp_path / folder / f"{n}{extension}", filled(n, 4, 4))
    assert set(pasted(inspect(tmp_path / "a")).column("label")) == {"class_1", "class_2"}
    assert sorted(pasted(inspect(tmp_path / "b")).column("label")) == ["ant"] * 3 + ["bee"] * 3


def test_held_out_splits_are_no_classes(tmp_path):
    for split in ("val", "test"):
        for n in NUMBERS:
            paint(tmp_path / f"{split}/{CLASSES[n % 3]}/{n}.png", n)
    assert sorted(pasted(inspect(tmp_path)).column("label")) == sorted(CLASSES * 4)


def test_folders_whose_files_have_partners_still_pair(tmp_path):
    for n in NUMBERS:
        for field in "xy":
            save(tmp_path / f"{field}_{n // 4}/{n % 4}.npy", filled(n, 2))
    assert numbers_of(pasted(inspect(tmp_path)), {"x": (2,), "y": (2,)}) == NUMBERS


def test_what_is_suggested_for_tiny_pictures_runs(tmp_path):
    for n in NUMBERS:
        paint(tmp_path / f"{n % 2}/{n}.png", n, (32, 28))
    output = inspect(tmp_path)
    assert only_batch(output)["image"].shape == (12, 28, 32, 3)
    added = "".join(re.findall(r"add (\..*)\.\n", output))
    assert "random_resized_crop" in added
    assert only_batch(output.replace('.png"),', f'.png"){added},'))["image"].shape == (12, 3, 28, 32)


@pytest.mark.parametrize(
    ("name", "stored", "mode", "value"),
    [("masks", "L", '"P"', 200), ("masks", "RGB", "None", 200), ("depth", "I;16", "None", 2000)],
)
def test_masks_are_cropped_with_their_images_and_not_blended(tmp_path, name, stored, mode, value):
    for n in NUMBERS:
        for folder, kind, high in (("images", "RGB", 255), (name, stored, value)):
            picture = Image.new(kind, (80 + n, 70))
            picture.paste(Image.new(kind, (40, 35), (high,) * 3 if kind == "RGB" else high))
            (tmp_path / folder).mkdir(exist_ok=True)
            picture.save(tmp_path / f"{folder}/{n}.png")
    output = inspect(tmp_path)
    assert f'ld.image("{name}/{{id}}.png", mode={mode}).random_resized_crop(224).random_flip()' in output
    batch = only_batch(output)
    assert batch[name].shape == ((12, 3, 224, 224) if stored == "RGB" else (12, 224, 224))
    assert np.unique(batch[name]).tolist() == [0, value]
    assert ((batch["images"] > 127) == (batch[name].reshape(12, -1, 224, 224) > 0)).mean() > 0.99


@pytest.mark.parametrize("partner", ["label", "point", "boxes", "smaller picture"])
def test_pictures_are_not_cropped_away_from_coordinates(tmp_path, partner):
    for n, name in enumerate(NAMES):
        paint(tmp_path / f"hr/{name}.png", n)
        if partner == "boxes":
            save(tmp_path / f"boxes/{name}.npy", filled(n, 4))
        elif partner == "smaller picture":
            paint(tmp_path / f"lr/{name}.png", n, (35, 45))
    if columns := {"label": ["label"], "point": ["x", "y"]}.get(partner):
        lines = [["file", *columns], *([name, *[str(n)] * len(columns)] for n, name in enumerate(NAMES))]
        (tmp_path / "list.csv").write_text("\n".join(map(",".join, lines)))
    shapes = {value.shape for value in only_batch(inspect(tmp_path)).values()}
    assert ((12, 3, 224, 224) if partner == "label" else (12, 90, 70, 3)) in shapes


@pytest.mark.parametrize(("side", "cropped"), [(8, 8), (70, 224)])
@pytest.mark.parametrize(("folders", "names"), [(("img", "gt"), ("img", "gt")), (("", ""), ("image", "mask"))])
def test_a_palette_beside_a_photo_is_a_mask(tmp_path, folders, names, side, cropped):
    for n in NUMBERS:
        paint(tmp_path / folders[0] / f"{n}.jpg", 20 * n, (side, side))
        (tmp_path / folders[1]).mkdir(exist_ok=True)
        (mask := Image.new("P", (side, side), n)).putpalette(bytes(range(255, 63, -1)))
        mask.save(tmp_path / folders[1] / f"{n}.png")
    output = inspect(tmp_path)
    assert f"uint8 ({side}, {side}, 1), 12 with a palette" in output
    photos, masks = map(only_batch(output).get, names)
    assert masks.shape == (12, cropped, cropped)
    assert masks[:, 0, 0].tolist() == (photos.mean(axis=(1, 2, 3)) / 20).round().tolist() == NUMBERS


@pytest.mark.parametrize("has_masks", [False, True])
def test_a_photo_is_turned_unless_its_mask_may_not_be(tmp_path, has_masks, recwarn):
    (exif := Image.Exif())[0x0112] = 3
    for n in NUMBERS:
        paint(path := tmp_path / f"photos/{n}.jpg", n)
        if n == 5:
            Image.new("RGB", (70, 90)).save(path, exif=exif)
        if has_masks:
            paint(tmp_path / f"masks/{n}.png", n, mode="L")
    output = inspect(tmp_path)
    assert "1 with an EXIF orientation" in output
    assert (", exif=True)" in output, "# Some pictures ask to be turned" in output) == (not has_masks, has_masks)
    assert not recwarn


def test_warnings_are_part_of_the_report(tmp_path, recwarn):
    for n in NUMBERS:
        paint(tmp_path / f"{n}.png", 1000 * n, mode="I;16")
    assert re.search(r"12 of over 8 bits\n\nWarning: .*16-bit values.*mode=None", inspect(tmp_path))
    assert not recwarn


def test_held_out_labels_can_keep_the_numbers_of_training(tmp_path):
    for n in NUMBERS:
        paint(tmp_path / f"train/{CLASSES[n % 3]}/{n}.png", n)
        paint(tmp_path / f"val/{CLASSES[1 + n % 2]}/{n}.png", n)
    training, output = inspect(tmp_path), inspect(tmp_path / "val")
    assert "classes=" not in training
    scope = {"train": pasted(training)}
    exec(output[output.index("import ") :].replace("encode=True", re.search(r"(classes=.*)\.\n", output)[1]), scope)
    assert {int(sample["label"]) for sample in scope["ds"]} == {1, 2}


@pytest.mark.parametrize("pattern", ["labels/{}.txt", "images/{}.xml", "annotations/instances.json", "README.txt"])
def test_pictures_are_not_cropped_away_from_boxes_that_are_not_read(tmp_path, pattern):
    for n in NUMBERS:
        paint(tmp_path / f"images/{n}.jpg", n)
        save(tmp_path / pattern.format(n), "boxes")
    shape = only_batch(inspect(tmp_path))["image"].shape
    assert shape == ((12, 3, 224, 224) if pattern == "README.txt" else (12, 90, 70, 3))


def test_every_spelling_of_jpeg_is_read(tmp_path):
    for n, extension in enumerate([".jpg", ".JPEG", ".jpe", ".jfif"]):
        paint(tmp_path / f"{n}{extension}", n)
    assert len(pasted(inspect(tmp_path))) == 4
