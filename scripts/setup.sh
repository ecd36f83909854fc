# What the other scripts share: system packages, the virtual environment and the build. Source it with bash.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${SHUNTER_VENV:-$root/.venv}
python=${PYTHON:-python3}
conda_libfabric=${XDG_CACHE_HOME:-$HOME/.cache}/shunter/libfabric-2.6
after_build=true # A command that run_stages calls before the first stage.
build_packages=(g++ cmake ninja-build libfabric-dev libhwy-dev libibverbs-dev libssl-dev libxxhash-dev nlohmann-json3-dev)

# Paths relative to the checkout let another clone hit the same ccache entries.
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
# One compiler a core: the largest files take gigabytes each.
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

say() { printf '== %s\n' "$*" >&2; }

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Installs whichever of these Debian or Ubuntu packages are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "There is no apt-get here; the build needs this system's equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Debian's libfabric has the fabric efa but not efa-direct, so the EFA tests take conda-forge's where they can.
install_libfabric() {
  if [[ -e $conda_libfabric/lib/libfabric.so.1 ]] || ! command -v micromamba >/dev/null; then return; fi
  say "Installing libfabric from conda-forge"
  micromamba create --yes --quiet --prefix "$conda_libfabric" --override-channels --channel conda-forge libfabric=2.6
}

# The package is only unpacked, because installing it would start a service that listens on every interface.
# The system's package lists may be missing or stale, and only root may update them, so this fetches its own.
install_prometheus() {
  if PATH=$venv/bin:$PATH command -v prometheus >/dev/null || ! command -v apt-get >/dev/null; then return; fi
  say "Unpacking Debian's Prometheus"
  local folder
  folder=$(mktemp -d)
  local apt=(apt-get -qq -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder")
  mkdir -p "$folder/lists/partial"
  (cd "$folder" && "${apt[@]}" update && "${apt[@]}" download prometheus && dpkg-deb --extract prometheus_*.deb .)
  install "$folder/usr/bin/prometheus" "$venv/bin"
  rm -r "$folder"
}

# Prints the folder of the libfabric for the EFA tests, or nothing for the system's. An empty SHUNTER_LIBFABRIC
# chooses the system's.
find_libfabric() {
  if [[ -v SHUNTER_LIBFABRIC ]]; then
    echo "$SHUNTER_LIBFABRIC"
  elif [[ -e $conda_libfabric/lib/libfabric.so.1 ]]; then
    echo "$conda_libfabric/lib"
  fi
}

# install_requirements EXPRESSION installs a list out of pyproject.toml, which the Python expression calls `toml`.
# Bytecode is left to the first import: most modules of these packages are never imported.
install_requirements() {
  "$venv/bin/python" -c "import sys, tomllib; toml = tomllib.load(sys.stdin.buffer); print(*$1, sep='\n')" \
    <"$root/pyproject.toml" | xargs -d '\n' "$venv/bin/pip" install --quiet --no-compile
}

# Makes the virtual environment, and gives it pyproject.toml's build requirements.
make_venv() {
  if [[ ! -x $venv/bin/pip ]]; then
    command -v "$python" >/dev/null || install_packages python3
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      fail "Shunter needs Python 3.11 or later, but $python is $("$python" -V); set PYTHON to a newer one"
    # Debian ships venv and Python.h apart from the interpreter.
    "$python" -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' \
      2>/dev/null || install_packages python3-venv python3-dev
    say "Creating $venv"
    "$python" -m venv "$venv"
  fi
  install_requirements 'toml["build-system"]["requires"]'
}

# Copies a verbose build's output to a log, and prints a line for each twentieth of Ninja's steps.
show_progress() {
  local line twentieths shown=0
  tee "$1" | while IFS= read -r line; do
    [[ $line =~ \[([0-9]+)/([0-9]+)\]\ (Building|Linking) ]] || continue
    twentieths=$((20 * BASH_REMATCH[1] / BASH_REMATCH[2]))
    ((twentieths <= shown)) || say "Compiled ${BASH_REMATCH[1]} of ${BASH_REMATCH[2]} files after $SECONDS s"
    shown=$twentieths
  done
}

# build_wheel FOLDER leaves a wheel in build/FOLDER/wheel. The next call compiles only what changed.
build_wheel() {
  local folder=$root/build/$1
  say "Building Shunter; the first time takes some minutes"
  rm -rf "$folder/wheel"
  mkdir -p "$folder"
  if ! SKBUILD_BUILD_DIR=build/$1 PYTHONUNBUFFERED=1 "$venv/bin/pip" wheel --verbose --no-build-isolation --no-deps \
    --wheel-dir "$folder/wheel" "$root" 2>&1 | show_progress "$folder/build.log"; then
    grep -v '\] Building ' "$folder/build.log" >&2
    fail "the build failed; its log is $folder/build.log"
  fi
}

install_wheel() {
  "$venv/bin/pip" install --quiet --no-compile --no-deps --force-reinstall "$root/build/$1"/wheel/*.whl
}

# Prints the CMake settings that suit this machine's GPUs. Each kind of GPU takes minutes to compile for, and 100
# stands for every compute capability 10.x.
serving_settings() {
  local gpus
  case $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) in
    *10.*) gpus=100 ;;
    *9.0*) gpus=90 ;;
    *) echo SHUNTER_CUDA=OFF && return ;;
  esac
  if command -v nvcc >/dev/null; then
    echo "SHUNTER_CUDA=ON;SHUNTER_CUDA_ARCHITECTURES=$gpus"
  else
    say "There is a GPU, but CUDA 13's nvcc is not on PATH, so this build serves only with --device cpu"
    echo SHUNTER_CUDA=OFF
  fi
}

# Does nothing unless Shunter is missing, older than its sources, or built for other GPUs.
install_for_serving() {
  local stamp=$venv/shunter-installed sources=("$root"/{CMakeLists.txt,pyproject.toml,cmake,include,python,src})
  local settings
  settings=$(serving_settings)
  if [[ -e $stamp && $(<"$stamp") == "$settings" && -z $(find "${sources[@]}" -newer "$stamp" -print -quit) ]]; then
    return
  fi
  install_packages "${build_packages[@]}"
  make_venv
  # No data flows here: a pipeline runs both at once, waits for both, and fails if either does.
  install_requirements 'toml["project"]["dependencies"]' >&2 |
    SKBUILD_CMAKE_DEFINE="SHUNTER_UNITY=ON;$settings" build_wheel serve
  install_wheel serve
  echo "$settings" >"$stamp"
}

compile_for_tests() {
  build_wheel test
  cmake --build "$root/build/test"
}

# Leaves the package in the virtual environment and the C++ tests in build/test.
build_for_tests() {
  install_packages "${build_packages[@]}" ccache clang-format-14 clang-tidy-14 g++-aarch64-linux-gnu git iproute2 \
    libgmock-dev libgtest-dev openmpi-bin
  install_libfabric
  make_venv
  install_prometheus
  unset PYTHONDONTWRITEBYTECODE # The tests start hundreds of interpreters, and each would compile all its imports.
  # ccache takes precompiled headers only with this sloppiness. The other two spare it work on each file.
  export CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_DEPEND=1 CCACHE_INODECACHE=1
  # Exported, so that the wheels that the packaging tests build find their objects in ccache.
  export SKBUILD_CMAKE_DEFINE="SHUNTER_TESTS=ON;SHUNTER_WERROR=ON"
  install_requirements 'toml["project"]["dependencies"] + toml["project"]["optional-dependencies"]["test"]' >&2 |
    compile_for_tests
  install_wheel test
}

# build_sanitized LIST builds the C++ tests in build/LIST. The CUDA runtime does not run under sanitizers.
build_sanitized() {
  local folder=$root/build/${1//,/-}
  (
    flock 9 # scripts/test may be building it in the background.
    cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING \
      -DSHUNTER_CUDA=OFF -DSHUNTER_TESTS=ON -DSHUNTER_SANITIZE="$1"
    cmake --build "$folder"
  ) 9>"$folder.lock"
}

run_ctest() { ctest --test-dir "$root/build/$1" --output-on-failure --no-tests=error "${@:2}"; }

# run_stages "ALL STAGES" [CHOSEN...] builds, then calls stage_NAME for each. One's failure does not stop the rest.
run_stages() {
  local stage start failed=() known=$1
  shift
  for stage in "$@"; do
    [[ " $known " == *" $stage "* ]] || fail "there is no stage '$stage'; the stages are: $known"
  done
  cd "$root"
  build_for_tests
  say "The build took $SECONDS s"
  "$after_build"
  for stage in ${*:-$known}; do
    say "Stage $stage"
    start=$SECONDS
    set +e # Not `stage || ...`: bash ignores `set -e` inside a command whose status is tested.
    (
      set -e
      "stage_$stage"
    )
    (($? == 0)) || failed+=("$stage")
    set -e
    say "Stage $stage took $((SECONDS - start)) s"
  done
  ((${#failed[@]} == 0)) || fail "these stages failed: ${failed[*]}"
  say "All passed in $SECONDS s"
}
