"""What a program tells Pillow holds on every route, and for that program alone."""

import os
import subprocess
import sys
from pkgutil import resolve_name

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin

import loaderd as ld
from every_route import check, refused
from loaderd.protocol.pillow_settings import DEFAULTS

PIXELS = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "photo"


@pytest.fixture
def cut(path, monkeypatch):
    """The pixels that Pillow makes of a cut JPEG, once it is told to."""
    Image.fromarray(PIXELS).save(path, "JPEG")
    os.truncate(path, path.stat().st_size // 2)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with Image.open(path) as image:
        return np.asarray(image)


def test_the_defaults_are_pillows():
    for setting, default in DEFAULTS.items():
        module, name = setting.split(".")
        assert getattr(resolve_name(f"PIL.{module}"), name, default) == default


def test_truncated_images_load_for_this_job_alone(path, cut, address, monkeypatch):
    part = ld.dataset(x=ld.image(path))
    check((part + part).subset([1]), address, x=[cut])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    refused(part, address, "truncated")


TRAINER = """
import sys
import loaderd as ld
from loaderd_client.pillow_settings import with_pillow_settings

data = ld.dataset(x=ld.image(sys.argv[1]))
print(with_pillow_settings(data._declaration) is data._declaration, "PIL" in sys.modules)
from PIL import ImageFile
print(with_pillow_settings(data._declaration) is data._declaration)
ImageFile.LOAD_TRUNCATED_IMAGES = True
with ld.Loader(data, num_workers=1, framework="numpy", transform=dict, multiprocessing_context="spawn") as loader:
    print(*(batch["x"].sum() for batch in loader))
"""


def test_defaults_add_nothing_and_changes_reach_spawned_workers(path, cut):
    run = subprocess.run([sys.executable, "-c", TRAINER, path], capture_output=True, text=True, start_new_session=True)
    assert run.stdout.split() == ["True", "False", "True", str(cut.sum())], run.stderr


def test_limits_are_raised_and_lowered(path, address, monkeypatch):
    (notes := PngImagePlugin.PngInfo()).add_text("notes", "a" * 2**21, zip=True)
    Image.fromarray(PIXELS).save(path, "PNG", pnginfo=notes)
    refused(ld.dataset(x=ld.image(path)), address, "raise PIL.PngImagePlugin.MAX_TEXT_CHUNK")
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**22)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    check(ld.dataset(x=ld.image(path)), address, x=[PIXELS])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1e3)
    refused(ld.dataset(x=ld.image(path)), address, "raise PIL.Image.MAX_IMAGE_PIXELS")


def test_a_plugin_that_cannot_reach_the_workers_is_named(path, address, monkeypatch):
    path.write_bytes(b"\1TOY")
    monkeypatch.setitem(Image.OPEN, "TOY", (lambda *_: Image.fromarray(PIXELS), None))
    with pytest.raises(ld.DataError, match="plugin for TOY does not reach .* num_workers=0"):
        ld.Loader(ld.dataset(x=ld.image(path)), address=address)
