"""Follow docs/camera.md, with a small detector and with stand-ins for the Jetson and its camera."""

import re
import shlex
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tensorflow as tf
from PIL import Image

from tests.handoff.devices import build_sh
from tests.machines import doubled_gpu, load_module
from tests.support import spec

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs" / "camera.md").read_text()
CELLS = 4


def detect_red(input_tensor):
    """Give each cell of a grid as a box, scored by how red it is. It resizes by itself, as the zoo's detectors do."""
    pixels = tf.image.resize(input_tensor, (32, 32)) / 255
    kernel = np.broadcast_to(np.array([12, -6, -6], "float32")[:, None] / 64, (8, 8, 3, 1))
    scores = tf.reshape(tf.sigmoid(tf.nn.conv2d(pixels, kernel, 8, "VALID") - 3), [1, -1, 1])
    corners = np.indices((CELLS, CELLS), "float32").reshape(2, -1).T / CELLS
    boxes = np.concatenate([corners, corners + 1 / CELLS], 1)[None, :, None]
    found = tf.image.combined_non_max_suppression(boxes, scores, 3, 3)
    return dict(zip(("detection_boxes", "detection_scores", "detection_classes", "num_detections"), found))


def scene(row, column):
    """Return a noisy grey RGB picture with one red cell."""
    rgb = np.random.default_rng([row, column]).integers(60, 120, (72, 128, 3), "uint8").repeat(10, 0).repeat(10, 1)
    rgb[row * 180 : (row + 1) * 180, column * 320 : (column + 1) * 320] = 250, 10, 10
    return rgb


def camera_showing(rgb):
    frames = iter([(True, rgb[..., ::-1].copy()), (False, None)])
    cv2 = mock.Mock()
    cv2.VideoCapture.return_value = SimpleNamespace(set=lambda *_: True, read=lambda: next(frames))
    return cv2


def command_in(text):
    typed = re.search(r"^trtprep (convert ssd_mobilenet_v2(?:.*\\\n)*.*)", text, re.MULTILINE)[1]
    return shlex.split(typed.replace("\\\n", " "))


def built_on(target, version, bench, command, monkeypatch):
    """Take the guide's first two steps for this JetPack, and return the folder."""
    monkeypatch.chdir(bench.folder)
    saved = bench.saved_model(detect_red, input_tensor=spec(1, None, None, 3, dtype="uint8"))
    with tarfile.open("ssd_mobilenet_v2.tar.gz", "w:gz") as archive:
        archive.add(saved, "ssd_mobilenet_v2/saved_model")
    Path("pictures").mkdir()
    for cell in range(3):
        Image.fromarray(scene(cell, 3 - cell)).save(f"pictures/{cell}.png")

    code, _, error = command(*(word.replace("jetpack5", target) for word in command_in(GUIDE)))
    assert code == 0, error
    folder = bench.folder / "detector"
    built = build_sh(folder, version)
    assert built.returncode == 0, built.stdout + built.stderr
    return folder


def test_guides_own_command_gives_an_engine_that_passes(bench, command, monkeypatch):
    assert (built_on("jetpack5", "8.5", bench, command, monkeypatch) / "model.engine").exists()


def test_from_the_archive_to_a_box_on_the_frame(bench, command, monkeypatch):
    folder = built_on("jetpack4", "8.2", bench, command, monkeypatch)  # whose double loads the stand-in's engine
    cv2 = camera_showing(scene(1, 2))
    with doubled_gpu("pycuda", monkeypatch, ["classic_8_2"]):
        run = load_module(folder / "run.py")
        assert run.main(["--runs", "1", "--warm-up", "0"]) is None
        monkeypatch.setitem(sys.modules, "run", run)
        monkeypatch.setitem(sys.modules, "cv2", cv2)
        exec(re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1], {})
    assert [call.args[1:3] for call in cv2.rectangle.call_args_list] == [((640, 180), (960, 360))]


def test_readme_shows_the_guides_command():
    shown = command_in((ROOT / "README.md").read_text())
    assert shown == command_in(GUIDE)[: len(shown)]
