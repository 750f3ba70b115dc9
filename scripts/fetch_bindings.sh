#!/usr/bin/env bash
# Put classic TensorRT's Python bindings and Triton's protobuf beside the environment, for the tests to check against.
# They can't be installed into it: the versions exclude each other, and Triton's client needs an older protobuf.
set -euo pipefail
python=$1
folder=$("$python" -c 'import sys; print(sys.prefix)')/bindings

fetch() {
  [ -d "$folder/$1" ] ||
    "$python" -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: --target "$folder/$1" "$2" ||
    echo "There is no $2 for this Python, so its tests will be skipped." >&2
}
fetch 8.6 tensorrt-bindings==8.6.1
fetch 10.3 tensorrt-cu12-bindings==10.3.0
fetch 10.16 tensorrt-cu12-bindings==10.16.1.11
fetch 11 tensorrt-cu12-bindings==11.4.0.106
fetch triton tritonclient==2.75.0
