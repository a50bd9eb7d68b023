#!/usr/bin/env bash
# From a water model to molecular dynamics in LAMMPS. It writes to the current folder.
set -euo pipefail
example=$(dirname "$0")
if [ $# -lt 1 ]; then
    echo "Usage: $0 MODEL [OPTIONS OF LMP]. MODEL is a run's folder, a checkpoint or a frozen model." >&2
    exit 2
fi
if ! command -v lmp > /dev/null; then
    echo "There is no lmp on the PATH. $example/README.md says how to install it." >&2
    exit 1
fi
model=$1
shift

dptrain freeze -c "$model" -o model.pt2
# Of two values for a variable, LAMMPS takes the first.
lmp -in "$example/in.lammps" "$@" -var structure "$example/water.lmp"
python "$example/compare.py" "$model" first.dump
