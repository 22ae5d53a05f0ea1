#!/bin/sh
# `setup.sh FOLDER PIP_ARGUMENT...` makes an environment with the tested versions. PYTHON names another interpreter.
set -eu
cd "$(dirname "$0")/.."
venv=$1
shift

if [ ! -x "$venv/bin/pip" ]; then
  supported='import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))'
  for python in ${PYTHON:-python3 python3.12 python3.11} ''; do
    [ -n "$python" ] || { echo "Python 3.11 or 3.12 is needed; name one with PYTHON=..." >&2; exit 2; }
    "$python" -c "$supported" 2>/dev/null && break
  done
  "$python" -m venv "$venv"
fi
install="$venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt"

torch=$(grep '^torch==' constraints.txt)
if nvidia-smi -L >/dev/null 2>&1; then
  echo "Found a GPU: installing the CUDA build of $torch"
else
  echo "Found no GPU: installing the CPU build of $torch"
  # pip's own sources may have that build. If not, uv knows where PyTorch publishes it.
  $install "$torch+cpu" 2>/dev/null ||
    { $install uv && "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --torch-backend cpu "$torch"; } ||
    echo "The CPU build could not be had: installing the default one, which is larger and also runs on a CPU"
fi
echo "Installing $* into $venv"
$install "$@"
