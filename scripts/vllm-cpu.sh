#!/usr/bin/env bash
# Installs vLLM into .venv with CPU kernels, which its wheel lacks and its source has. `make vllm-cpu` runs this.
set -euo pipefail
cd "$(dirname "$0")/.."
[ "$(uname -sm)" = "Linux x86_64" ] || { echo "This build is for Linux on x86-64 with AVX2" >&2; exit 2; }

version=$(sed -n 's/^vllm==//p' constraints.txt)
python=$PWD/.venv/bin/python
pip=("$python" -m pip --quiet --disable-pip-version-check)
install=("${pip[@]}" install --constraint "$PWD/constraints.txt")
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
torch_version=$("$python" -c 'from importlib.metadata import version; print(version("torch"))')
cache=${XDG_CACHE_HOME:-$HOME/.cache}/nemo-rl-lite/vllm-$version-torch-$torch_version
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

echo "Fetching the source of vLLM $version"
"${install[@]}" 'setuptools<81' setuptools-scm setuptools-rust wheel
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
  "${pip[@]}" download --no-deps --no-binary vllm --no-build-isolation "vllm==$version"
tar --extract --no-same-owner --strip-components=1 --file "vllm-$version.tar.gz"

echo "Installing vLLM without its CUDA dependencies"
had_triton=$("$python" -c 'from importlib.util import find_spec; print(bool(find_spec("triton")))')
"${install[@]}" --requirement requirements/common.txt "$(grep -o '^numba[^#]*' requirements/cpu.txt)"
"${install[@]}" --no-deps vllm
# xgrammar asks for Triton, and vLLM would take that GPU build for one that runs on a CPU.
[ "$had_triton" = True ] || "${pip[@]}" uninstall --yes triton

if [ ! -f "$cache/kernels.so" ]; then
  echo "Compiling its AVX2 kernels, which takes a few minutes; they are kept in $cache"
  (cd csrc/cpu && "$python" generate_cpu_attn_dispatch.py >/dev/null)
  # oneDNN would have to be downloaded and built. With its operators left out, vLLM uses torch's matrix product.
  sed -i 's/^\(#if defined(__AVX512F__) ||\) defined(__AVX2__) ||/\1/' csrc/cpu/torch_bindings.cpp
  sed -n '/set(VLLM_EXT_SRC_AVX2/,/)/p' cmake/cpu_extension.cmake | grep -o 'csrc/[^"]*' | grep -v dnnl |
    xargs -P "$(nproc)" -n 1 g++ -c -std=c++20 -O2 -w -fPIC -fopenmp -mavx2 -mf16c -Icsrc \
      -DNDEBUG -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3 \
      -isystem "$site/torch/include" -isystem "$site/torch/include/torch/csrc/api/include" \
      -isystem "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
  g++ -shared -fopenmp ./*.o -L"$site/torch/lib" -ltorch -ltorch_cpu -lc10 -o kernels.so
  mkdir -p "$cache" && cp kernels.so "$cache/partial.so" && mv "$cache/partial.so" "$cache/kernels.so"
fi
cp "$cache/kernels.so" "$site/vllm/_C_AVX2.abi3.so"
# On a newer processor vLLM would ask for AVX-512 and AMX kernels, which this build lacks. AVX2 code runs there too.
newer='torch\.cpu\._is_(avx512|amx)[a-z0-9_]*_supported\(\)'
grep -rlE --include='*.py' "$newer" "$site/vllm" >asking || true # none on a second run
xargs -r sed -i -E "s/$newer/False/g" <asking
