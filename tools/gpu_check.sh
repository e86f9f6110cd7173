#!/usr/bin/env bash
# Run the GPU tests, then the GPU benchmark. Arguments are passed to `hitfinder bench`, as in
#   tools/gpu_check.sh run.cxi --geometry run.geom --workers 12
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

# Without a GPU pytest would skip the tests and succeed.
python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA GPU")'
(cd "$root" && python -m pytest -q -n 8 tests/classify/gpu tests/classify/pixels tests/classify/selfcal)
python -m hitfinder bench --device cuda --through memory "$@"
