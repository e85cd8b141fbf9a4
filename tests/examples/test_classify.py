import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.conftest import has_gpu
from tests.support.checks import stored_results
from tests.support.scripts import ROOT, run_python

CLASSIFY = ROOT / "examples/classify.py"


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def album(tmp_path):
    folder = tmp_path / "album"
    (folder / "more").mkdir(parents=True)
    bundled = Path(importlib.util.find_spec("skimage").origin).with_name("data")
    for name in ("chelsea.png", "coffee.png", "camera.png", "more/rocket.jpg"):
        shutil.copy(bundled / Path(name).name, folder / name)
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: a quarter turn clockwise
    with Image.open(folder / "coffee.png") as image:
        image.convert("CMYK").save(folder / "turned é.jpg", exif=exif)
    (folder / "notes.txt").write_text("no picture")
    (folder / "cut.png").write_bytes((folder / "coffee.png").read_bytes()[:2000])
    return folder


def save_tiny_model(transformers, folder, seed):
    torch.manual_seed(seed)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=5)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    preprocessing = {"size": {"shortest_edge": 32}, "crop_pct": 0.8, "resample": 3}
    preprocessing |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.3]}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))


def assert_matches_a_plain_loop(transformers, model, album, out):
    """The loop uses the library's own preprocessing, in the form that needs no torchvision."""
    kind = getattr(transformers, "ConvNextImageProcessorPil", None) or transformers.ConvNextImageProcessor
    processor = kind.from_pretrained(model)
    network = transformers.AutoModelForImageClassification.from_pretrained(model)
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert [line["file"] for line in lines] == [
        "camera.png",
        "chelsea.png",
        "coffee.png",
        "turned é.jpg",
        "more/rocket.jpg",
    ]
    tolerance = 2e-2 if has_gpu() else 2e-3
    for line in lines:
        with Image.open(album / line["file"]) as image, torch.no_grad():
            inputs = processor(ImageOps.exif_transpose(image).convert("RGB"), return_tensors="pt")
            [scores] = network(**inputs).logits.softmax(dim=1).numpy()
        score_of = {network.config.id2label[index]: score for index, score in enumerate(scores)}
        np.testing.assert_allclose([line["score"], score_of[line["label"]]], scores.max(), atol=tolerance)
    return {line["file"]: line["label"] for line in lines}


def test_a_tiny_models_labels_match_a_plain_loops_and_are_never_stale(transformers, album, tmp_path):
    def run():
        done = run_python(CLASSIFY, ".", "--model", model, cwd=album)
        assert_matches_a_plain_loop(transformers, model, album, album / "labels.jsonl")
        skipped = [line for line in done.stderr.splitlines() if line.startswith("skipped")]
        assert len(skipped) == 2 and "cut.png:" in skipped[0] and "notes.txt:" in skipped[1]
        return stored_results(album / "labels.jsonl.checkpoint")

    model = tmp_path / "tiny"
    save_tiny_model(transformers, model, seed=0)
    assert run() == 5
    Image.new("RGB", (40, 90), "red").save(album / "chelsea.png")
    (album / "labels.jsonl").unlink()
    assert run() == 6
    save_tiny_model(transformers, model, seed=1)
    assert run() == 11


def test_a_missing_folder_or_an_output_among_the_photographs_is_an_error(album):
    assert "is not a folder" in run_python(CLASSIFY, "absent", cwd=album, status=1).stderr
    assert "part of the input" in run_python(CLASSIFY, ".", "--out", "coffee.png", cwd=album, status=1).stderr


@pytest.mark.slow
def test_resnet_50s_labels_match_a_plain_loops(transformers, album, tmp_path):
    run_python(CLASSIFY, album, cwd=tmp_path)
    # Found by another process, since the hub's client would keep a connection open in this one.
    finding = "from huggingface_hub import hf_hub_download as get; print(get('microsoft/resnet-50', 'config.json'))"
    config = run_python("-c", finding).stdout.strip()
    labels = assert_matches_a_plain_loop(transformers, Path(config).parent, album, tmp_path / "labels.jsonl")
    assert "cat" in labels["chelsea.png"] and labels["coffee.png"] == "espresso"
