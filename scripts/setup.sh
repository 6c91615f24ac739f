#!/bin/sh
# Builds .venv, with vLLM's CPU build, from the pins in requirements.lock.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if ! "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))'; then
    echo "draftgate needs Python 3.11 to 3.14. Name one: make setup PYTHON=python3.12" >&2
    exit 1
fi
[ -x .venv/bin/pip ] || "$python" -m venv --clear .venv

pin() { grep "^$1==" requirements.lock; }
install() { .venv/bin/uv pip install --quiet --python .venv/bin/python "$@"; }

echo "Installing torch and vLLM's CPU build. The first time takes a few minutes."
# pip takes a CPU build of torch where it is set up to find one, and otherwise the usual build.
if ! .venv/bin/pip install --no-deps --no-compile "$(pin uv)" "$(pin torch)" >.venv/pip.log 2>&1; then
    cat .venv/pip.log >&2
    exit 1
fi
# The usual build needs its CUDA libraries even on a CPU, and pins them itself.
install "$(pin torch)"
install --no-deps --requirement requirements.lock
install --no-deps --no-build-isolation --editable .
# Or every engine start would compile it again where bytecode is not written. Libraries' tests and
# transformers' models are large, and seldom imported. A few files are templates, and fail.
unused='site-packages/.*(/tests/|/testing/_internal/|/models/[^/]+/(modeling|modular)_)'
.venv/bin/python -m compileall -qq -j 0 -x "$unused" .venv/lib app >/dev/null 2>&1 || true
