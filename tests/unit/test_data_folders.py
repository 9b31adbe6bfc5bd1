"""A folder gives all of its samples, and none of its labels."""

import numpy as np
import pytest
import torch
from PIL import Image

from numgap import InputError
from numgap.loading.choices import Hooks, Workload
from numgap.loading.data.sources import open_source
from numgap.loading.workload import open_workload


def filled(folder, names):
    for path in (folder / name for name in names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".png", ".jpg"):
            Image.new("RGB", (2, 2)).save(path)
        elif path.suffix == ".npy":
            np.save(path, np.ones((1, 2), np.float32))
        else:
            path.write_text("0 0.5 0.5\n")
    return folder


def names_in(folder):
    with open_source(folder) as source:
        return " ".join(record.name for record in source.records)


def test_links_are_followed_and_no_folder_is_read_twice(tmp_path):
    filled(tmp_path, "data/cats/1.png store/dogs/2.png store/3.png")
    links = {"dogs": "store/dogs", "3.png": "store/3.png", "cats/up": "data", "all": "."}
    for link, real in (links | {"best": "data/cats"}).items():
        (tmp_path / "data" / link).symlink_to(tmp_path / real)
    (tmp_path / "alias").symlink_to(tmp_path / "data")
    assert names_in(tmp_path / "alias") == "3.png cats/1.png dogs/2.png"


def test_a_broken_link_is_named(tmp_path):
    (filled(tmp_path, "1.png") / "dogs").symlink_to("unmounted")
    with pytest.raises(InputError, match="dogs is a link to unmounted"):
        names_in(tmp_path)


@pytest.mark.parametrize(
    ("samples", "others"),
    [
        ("images/1.jpg images/2.jpg", "labels/1.txt labels/2.txt classes.txt train.txt val.txt"),
        ("1.jpg 2.jpg", "gt_1.txt gt_2.txt list.csv"),
        ("1.jpg 2.jpg", "1.npy 2.npy mean.npy"),
        ("images/1.jpg images/2.jpg", "masks/1.png masks/2.png"),
        ("1.png 2.png", "1_mask.png 2_mask.png"),
        ("left/a_1_left8.png left/a_2_left8.png", "gtFine/a_1_gt_ids.png gtFine/a_2_gt_ids.png"),
        ("mask/1.jpg no_mask/1.jpg", "labels.csv"),
        ("1.npy 2.npy", "1.txt 2.txt all.txt labels.npy"),
        ("a.txt:1 b.txt:1 c.txt:1", "README.txt logo.png"),
        ("1.jpg", "1.heic"),
    ],
)
def test_labels_are_no_samples(tmp_path, samples, others):
    assert names_in(filled(tmp_path, f"{samples.replace(':1', '')} {others}")) == samples


def test_a_model_without_preprocessing_gets_the_tensors(tmp_path):
    workload = Workload(filled(tmp_path, "1.npy 1.png"))
    model, example = torch.nn.Linear(2, 2), torch.ones(1, 2)
    with open_workload(model, example, workload, Hooks(), exports=True) as spec:
        assert spec.data.names == ["1.npy"]


def test_images_that_cannot_be_decoded_are_not_passed_over(tmp_path):
    with pytest.raises(InputError, match=r"cannot decode .*2\.heic"):
        names_in(filled(tmp_path, "1.jpg 2.heic"))
