#!/usr/bin/env bash
# Usage: check.sh WHAT PYTHON...
# Installs WHAT (a wheel, an sdist or a git URL) once, outside the checkout, and runs the demo from
# there beside each PYTHON's torch.
set -euo pipefail
what=$1
shift
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
"$1" -m pip install -q --no-deps --target "$place/site" "$what"
cd "$place"
export PYTHONPATH=$place/site

for file in py.typed _C/__init__.pyi; do test -f "site/symmem/$file"; done
test -f site/_symmem_launch/hook/sitecustomize.py
if ldd site/symmem/_C.*.so | grep -E 'torch|c10|cuda'; then exit 1; fi
for python in "$@"; do
  test "$("$python" -c 'import symmem; print(symmem.__path__[0])')" = "$place/site/symmem"
  "$python" site/bin/symmem demo --size '32 MiB' | tee output
  grep -q 'assert_all_freed() passes' output
done
