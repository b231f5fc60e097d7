#!/usr/bin/env bash
# From a PyTorch model to trained weights, in the shell. It needs no GPU, and uses one if it can.
#
#     bash samples/shell/walkthrough.sh [FOLDER]     # writes to out/shell by default
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-out/shell}" && cd "${1:-out/shell}"
run() { echo; echo "\$ $*"; "$@"; }

# Only these two steps need the model's code.
run python "$here/model.py" data.npz
run stepgraph export "$here/model.py:build" -o model.sgp

# Turn it into a training step, read what changed, and check it against its unfused baseline.
run stepgraph opt model.sgp --recipe "$here/recipe.txt" -o train.sgp
run stepgraph show train.sgp --diff model.sgp
run stepgraph compare train.sgp --data data.npz

# Train. With a higher --epochs, the same command goes on from the checkpoint.
run stepgraph train train.sgp --data data.npz --epochs 8 --checkpoint checkpoint

# Put the trained weights into the forward program. `-o trained.onnx` would write ONNX.
run stepgraph opt model.sgp --state checkpoint -o trained.sgp
