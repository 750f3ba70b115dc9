#!/usr/bin/env bash
# Set everything up, write a TF1 model with a tf.map_fn loop, and convert it to an engine.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
.venv/bin/python samples/landmark_cnn.py out
echo
echo "The same from the command line:"
set -x
.venv/bin/trtprep convert out/landmark_cnn/frozen.pb -o out/demo --input image_tensor=-1x256x256x3
