"""The `convolt` command, as a user runs it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import convolt
from convolt import data, models, nn
from convolt.cli import arguments, inspect, main, output

CLASSES = ["[bold]$dark^$", "明るい"]  # neither is markup


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Dark images and twice as many bright ones, of mixed sizes."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name, low, count in zip(CLASSES, (0, 150), (10, 20), strict=True):
        (root / name).mkdir()
        for index in range(count):
            pixels = random.integers(low, low + 100, (20 + index, 30, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    (root / "notes.txt").write_text("not an image")
    return root


@pytest.fixture(scope="module")
def model(photos, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "photos.safetensors"
    assert main(["train", str(photos), "--size", "16", "--epochs", "30", "--out", str(path)]) == 0
    return path


@pytest.fixture
def run(capsys):
    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_info_as_a_module():
    lines = subprocess.check_output([sys.executable, "-m", "convolt", "info"], text=True).splitlines()
    assert [line.split(":")[0] for line in lines] == list(convolt.info())
    assert lines[-1].split()[1] == convolt.__version__


def test_every_model_can_be_named():
    assert list(arguments.MODELS) == list(models.BUILDERS)


def test_quick_bench_needs_no_optional_package(tmp_path):
    hidden = dict.fromkeys(["torch", "onnx", "onnxruntime", "ncnn", "matplotlib", "scipy"])
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({hidden})")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_CORETYPE": "Nehalem"}
    environment.pop("CONVOLT_ISA", None)
    command = [sys.executable, "-m", "convolt", "bench", "--quick", "--json", "times.json"]
    table = subprocess.check_output(command, env=environment, text=True)
    assert max(map(len, table.splitlines())) <= 80 and "…" not in table
    times = json.loads((tmp_path / "times.json").read_text())
    assert {row["contender"] for row in times["results"]} - {"convolt Numba"} == {
        "naive",
        "im2col",
        "NumPy",
        "convolt",
    }
    assert "Nehalem" not in str(times["machine"]["blas"])


def test_plain_train_learns_the_digits_and_spares_an_existing_file(run, tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    status, text, _ = run("train", "--json", "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert status == 0 and scores["test_accuracy"] >= 0.96 and scores["seconds"] > 0
    assert (tmp_path / "model.safetensors").read_text() == "precious"
    assert "model-2.safetensors" in text
    saved = nn.evaluate(nn.load("model-2.safetensors"), *data.load().test)
    assert saved["accuracy"] == pytest.approx(scores["test_accuracy"])


@pytest.mark.parametrize("architecture", arguments.MODELS)
def test_each_model_trains_on_oblong_images(run, architecture):
    x = np.random.default_rng(0).integers(256, size=(11, 12, 20), dtype=np.uint8)
    np.savez("oblong.npz", x_train=x, y_train=np.arange(11) % 2)
    assert run("train", "oblong.npz", "--model", architecture, "--epochs", 1, "--batch-size", 4)[0] == 0
    model = nn.load("model.safetensors")
    assert model(model.prepare(x[0])).shape == (1, 2)


def test_train_reports_each_class_and_the_baseline(run, photos):
    _, text, _ = run("train", photos, "--size", 16, "--epochs", 30)
    rows = [line.split() for line in text.splitlines()]
    assert [CLASSES[0], "8", "2", "100.0%"] in rows and [CLASSES[1], "16", "4", "100.0%"] in rows
    assert "largest class scores 66.7%" in text and "notes.txt" in text


def test_interrupt_keeps_the_last_finished_epoch(run, photos, monkeypatch):
    step, weights = convolt.optim.Adam.step, []

    def interrupted_step(optimizer):
        if len(weights) == 7:  # there are three steps an epoch
            raise KeyboardInterrupt
        step(optimizer)
        weights.append(optimizer.parameters[0].data.copy())

    monkeypatch.setattr(convolt.optim.Adam, "step", interrupted_step)
    status, text, _ = run("train", photos, "--size", 16, "--batch-size", 8)
    assert status == 130 and "model.safetensors holds epoch 2" in text
    np.testing.assert_array_equal(nn.load("model.safetensors")[0].weight.data, weights[5])


def test_predict_prepares_as_training_did(model, photos):
    image = photos / CLASSES[0] / "0.png"
    seen = np.concatenate([split.x[:] for split in data.load(photos, size=16)])
    assert (seen == nn.load(model).prepare(image)).all(axis=(1, 2, 3)).sum() == 1


def test_predict_goes_on_past_an_unreadable_image(run, model, photos):
    dark, bright = (photos / name / "3.png" for name in CLASSES)
    status, text, errors = run("predict", model, dark, photos / "notes.txt", bright)
    rows = [line.split("\t") for line in text.splitlines()]
    assert [row[:2] for row in rows] == [[str(dark), CLASSES[0]], [str(bright), CLASSES[1]]]
    assert status == 1 and "notes.txt" in errors


@pytest.mark.parametrize(("name", "exif"), [("cut.webp", b"II*\0"), ("junk.png", b"not EXIF data")])
def test_damaged_exif_gets_one_line(run, model, name, exif):
    Image.new("L", (8, 8)).save(name, exif=exif)
    status, _, errors = run("predict", model, name)
    assert (status, errors.count("\n")) == (1, 1) and name in errors and "EXIF data is damaged" in errors


def test_pillows_warnings_stay_off_the_terminal(run, model, recwarn):
    Image.new("L", (8, 8)).save("cut.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0junk")
    assert run("predict", model, "cut.jpg")[0] == 0 and not recwarn


def test_predict_applies_softmax_once(run, model, photos):
    with_softmax = nn.load(model).append(nn.Softmax())
    nn.save(with_softmax, "softmax.safetensors")
    image = photos / CLASSES[0] / "3.png"
    assert run("predict", "softmax.safetensors", image) == run("predict", model, image)


def test_inspect(run, model, photos):
    image = photos / CLASSES[0] / "3.png"
    status, text, _ = run("inspect", model, image)
    assert status == 0 and CLASSES[0] in text and "2 MaxPool2d: 6x8x8" in text
    assert run("inspect", model, "--plot", "filters.png")[0] == 0
    assert run("inspect", model, image, "--plot", "maps.png")[0] == 0
    with Image.open("filters.png") as filters, Image.open("maps.png") as maps:
        assert maps.height > filters.height


def test_inspect_draws_the_real_filters_and_maps(model, photos):
    network = nn.load(model)
    batch = network.prepare(photos / CLASSES[1] / "0.png")
    tiles = {row.label.split("\n")[0]: row.tiles for row in inspect.rows(network, batch)}
    np.testing.assert_array_equal(tiles["layer 0 filters"][4, :, :, 1], network[0].weight.data[4, 1])
    np.testing.assert_allclose(tiles["layer 4 ReLU"], network[:5](batch)[0], atol=1e-5)


def test_model_without_preparation(run, photos):
    nn.save(models.lenet(), "bare.safetensors")
    assert "Conv2d(1, 6, 5" in run("inspect", "bare.safetensors")[1]
    for command in "predict", "inspect":
        status, _, errors = run(command, "bare.safetensors", photos / CLASSES[0] / "0.png")
        assert status == 1 and "preparation" in errors


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required"),
        ("train --model alexnet", "alexnet"),
        ("train --epochs 0", "--epochs"),
        ("train --lr nan", "--lr"),
        ("train --lr 1e30 --epochs 1", "learning rate"),
        ("train --size 4", "--size"),
        ("train --size 100000", "4096"),
        ("train nowhere", "nowhere: No such file"),
        ("train junk.npz", "not an .npz"),
        ("train .", "no subfolders"),
        ("train --out nowhere/model.safetensors", "no folder nowhere"),
        ("train --out .", "it is a folder"),
        ("train junk.npz --out junk.npz", "another use"),
        ("train --out same --json same", "another use"),
        ("predict nowhere junk.npz", "nowhere: No such file"),
        ("predict junk.npz junk.npz", "not a convolt model"),
        ("predict MODEL nowhere.png", "nowhere.png"),
        ("inspect MODEL junk.npz", "junk.npz"),
        ("inspect MODEL a.png --plot a.png", "another use"),
        ("bench --plot chart.docx", ".png"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning:convolt.nn")
def test_mistake_gets_one_line(run, model, tmp_path, command, cause):
    (tmp_path / "junk.npz").write_text("this is some other kind of file")
    status, _, errors = run(*(model if word == "MODEL" else word for word in command.split()))
    assert status != 0 and len(errors.splitlines()) == 1 and cause in errors
    assert os.listdir() == ["junk.npz"]


def test_plot_without_matplotlib_names_the_remedy(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in run("bench", "--plot", "chart.png")[2]


def test_names_cannot_control_the_terminal():
    assert output.printable("猫\x1b[2J\n\udce9") == r"猫\x1b[2J\n\udce9"
