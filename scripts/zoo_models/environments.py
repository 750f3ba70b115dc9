"""The exporters' own Python environments."""

import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple


class Environment(NamedTuple):
    """`script` exports one model there.

    `bare` are installed without their requirements, which pin too much. `aside` goes into a folder of that name, since
    it would overwrite another package.
    """

    title: str
    script: str
    python: str
    packages: str
    bare: str = ""
    aside: str = ""


_TENSORFLOW_2_13 = "tensorflow-cpu==2.13.1 setuptools<80"
_DETECTION_API = "tf-models-research-object-detection==2.8.0.post1"
_FOR_THE_GARDEN = (
    "protobuf==3.20.3 gin-config pyyaml pillow scipy matplotlib pycocotools tf-slim tensorflow-addons "
    "tensorflow-datasets==4.9.3 tensorflow-metadata==1.14.0 tensorflow-hub==0.14.0 immutabledict "
    "tensorflow-model-optimization==0.7.5 opencv-python-headless<4.10 sentencepiece pandas tensorflow-io==0.34.0"
)

API_TF1 = Environment(
    "Object Detection API of May 2019, TensorFlow 1.15",
    "detection_api_tf1.py",
    "3.7",
    "tensorflow-cpu==1.15.0 protobuf==3.20.3 numpy<1.19 pillow matplotlib tf-slim",
    "tensorflow-object-detection-api==0.1.1",
    aside=_DETECTION_API,  # for its copy of TF-Slim's networks
)
API_TF2 = Environment(
    "Object Detection API 2.8, TensorFlow 2.13",
    "detection_api_tf2.py",
    "3.11",
    f"{_TENSORFLOW_2_13} {_FOR_THE_GARDEN}",
    f"{_DETECTION_API} tf-models-official==2.13.2",  # the API is built on the Model Garden
)
GARDEN = Environment(
    "Model Garden 2.15",
    "model_garden.py",
    "3.11",
    f"tensorflow-cpu==2.15.1 setuptools<80 {_FOR_THE_GARDEN}",
    "tf-models-official==2.15.0",
)
KERAS_CV = Environment(
    "KerasCV 0.9, TensorFlow 2.15",
    "keras_cv_models.py",
    "3.11",
    "tensorflow-cpu==2.15.1 keras-cv==0.9.0 tensorflow-metadata==1.14.0 tensorflow-datasets==4.9.3",
)
KERAS_HUB = Environment(
    "KerasHub 0.32, Keras 3",
    "keras_hub_models.py",
    "3.11",
    "tensorflow-cpu==2.21.* keras==3.15.1 regex kagglehub tokenizers",
    "keras-hub==0.32.0",
)
TRANSFORMERS = Environment(
    "transformers 4.57, TensorFlow 2.15",
    "transformers_models.py",
    "3.11",
    "tensorflow-cpu==2.15.1 transformers==4.57.6",
)
TRANSFORMERS_SEQUENCES = TRANSFORMERS._replace(script="transformers_sequences.py")
SEQUENCES_TF1 = Environment(
    "TensorFlow 1.15, with tf.contrib", "sequences_tf1.py", "3.7", "tensorflow-cpu==1.15.0 protobuf==3.20.3 numpy<1.19"
)
SEQUENCES_TF2 = Environment(
    "TensorFlow 2.13, with Addons and Estimator", "sequences_tf2.py", "3.11", f"{_TENSORFLOW_2_13} tensorflow-addons"
)


def python_of(environment: Environment, root: Path) -> Path:
    """Install the environment under `root`, unless it is there already, and return its interpreter."""
    wanted = f"{environment.python} {environment.packages} {environment.bare} {environment.aside}".strip()
    folder = root / f"env-{zlib.crc32(wanted.encode()):08x}"
    python, receipt = folder / "bin" / "python", folder / "installed"
    if not receipt.exists():
        subprocess.run([_interpreter(environment.python), "-m", "venv", "--clear", folder], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"]
        subprocess.run([*install, *environment.packages.split()], check=True)
        if environment.bare:
            subprocess.run([*install, "--no-deps", *environment.bare.split()], check=True)
        if environment.aside:
            subprocess.run([*install, "--no-deps", "--target", folder / "aside", environment.aside], check=True)
        receipt.write_text(wanted)
    return python


def _interpreter(version: str) -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = next(pyenv.glob(f"versions/{version}.*/bin/python"), None) or shutil.which(f"python{version}")
    if not found:
        sys.exit(f"This exporter needs Python {version}. Install it with pyenv, or put python{version} on the PATH.")
    return str(found)
