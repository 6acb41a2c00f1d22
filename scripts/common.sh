# Sourced by the other scripts: goes to the repository's root and settles which Python to use.
set -euo pipefail

if [[ -n ${PYTHON:-} ]]; then
  python=$("$PYTHON" -c 'import sys; print(sys.executable)')
  export PYTHON=$python # a relative path would break below
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
python=${python:-$root/.venv/bin/python}
export PATH="$(dirname "$python"):$PATH"
export PYTHONPATH="$root/python${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1
cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc) # nproc obeys those two
build=$root/build/current # a link to the build that scripts/setup made last
server=$root/build/server/encoding-server
# These files get their cases from the operator table, the recordings and EveryOperator, so a new
# operator or layer joins by itself.
quick_tests=("$root"/py_tests/test_{operators,recorded,whole_model,released,fx}.py
  "$root"/py_tests/properties/test_random_problems.py -k 'not (compiles or export or opcheck)' -n 2)

step() { printf '\n==> %s\n' "$*"; }
fail() { printf 'error: %s\n' "$*" >&2 && exit 1; }
has() { command -v "$1" >/dev/null; }
has_gpu() { has nvidia-smi && nvidia-smi -L 2>/dev/null | grep GPU >/dev/null; }
has_nvcc() { has "${CUDACXX:-nvcc}"; }

if ! has_nvcc && [[ -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]]; then
  export PATH="$PATH:${CUDA_HOME:-/usr/local/cuda}/bin"
fi

# pip_install NAME ARGUMENT...: installs into .venv, unless these arguments were installed last.
pip_install() {
  [[ -z ${PYTHON:-} ]] || return 0
  local stamp=$root/.venv/$1.stamp wanted
  shift
  wanted="$* $(cat requirements-*.txt | cksum)"
  [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]] || return 0
  step "Installing $*"
  "$python" -m pip install "$@"
  echo "$wanted" >"$stamp"
}

has_header() { "${CXX:-c++}" -std=c++20 -E -x c++ - <<<"#include <$1>" &>/dev/null; }
has_server_packages() { has pkg-config && pkg-config --exists CLI11 cpp-httplib libzip nlohmann_json; }

# build_server FOLDER: against the encoding_ops that $python imports.
build_server() {
  local prefix
  prefix=$("$python" -c 'import encoding_ops; print(encoding_ops.cmake_prefix_path())') &&
    cmake -S server -B "$1" --log-level=WARNING -DEncodingOps_DIR="$prefix/lib/cmake/EncodingOps" \
      -DPython_EXECUTABLE="$python" ${ENCODING_SERVER_WERROR:+-DCMAKE_COMPILE_WARNING_AS_ERROR=ON} &&
    cmake --build "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$cores}" && return
  rm -f "$1/encoding-server" # it might be for another torch
  return 1
}
