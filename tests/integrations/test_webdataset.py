"""Shards that the webdataset package has written give the samples that it reads from them."""

import numpy as np
import pytest
import webdataset as wds

import loaderd as ld
from every_route import check


@pytest.mark.parametrize("folder", ["", "train/"])
def test_shards_give_webdatasets_samples(tmp_path, address, folder):
    generator = np.random.default_rng(0)
    with wds.ShardWriter(str(tmp_path / "shard-%06d.tar"), maxcount=4, verbose=0) as writer:
        for number in range(10):
            picture, mask = generator.integers(256, size=(2, 8, 12, 3), dtype=np.uint8)
            values = {"png": picture, "seg.png": mask, "jpg": picture, "cls": number % 3, "txt": f"caption {number}"}
            writer.write({"__key__": f"{folder}{number:04}", "npy": mask[0], "json": {"id": number}} | values)
    shards = sorted(map(str, tmp_path.glob("*.tar")))
    stored = list(wds.WebDataset(shards, shardshuffle=False))
    decoded = list(wds.WebDataset(shards, shardshuffle=False).decode("rgb8"))

    sample = f"shard-{{n}}.tar/{folder}{{key}}"
    data = ld.dataset(
        jpg=ld.binary(f"{sample}.jpg"),
        mask=ld.image(f"{sample}.seg.png"),
        label=ld.text(f"{sample}.cls", dtype="int64"),
        caption=ld.text(f"{sample}.txt"),
        array=ld.npy(f"{sample}.npy"),
        id=ld.json(f"{sample}.json", "id"),
        root=tmp_path,
    )
    names = {"mask": "seg.png", "label": "cls", "caption": "txt", "array": "npy"}
    expected = {name: [each[extension] for each in decoded] for name, extension in names.items()}
    check(data, address, jpg=[each["jpg"] for each in stored], id=[each["json"]["id"] for each in decoded], **expected)
