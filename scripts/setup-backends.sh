#!/usr/bin/env bash
# Installs what `make test-backends` and `make test-newest` need on Debian or Ubuntu. Running it again changes nothing.
#
#   system    Slurm, munge, Open MPI and iproute2; no service is started or enabled
#   s3        SeaweedFS, an S3 server, linked as ./.venv/bin/weed
#   horovod   built once into a cached wheel, and installed into ./.venv unless BUILD_ONLY is set
#   xla       the oldest Python and torch that abreast supports, with PyTorch/XLA, linked as ./.venv-xla
#   newest    the highest Python that abreast declares, with the newest release of torch, as ./.venv-newest
#
# Usage: scripts/setup-backends.sh [system] [s3] [horovod] [xla] [newest]     (all but the last by default)
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
cache=${XDG_CACHE_HOME:-$HOME/.cache}/abreast
python=$PWD/.venv/bin/python
horovod_version=0.28.1
seaweedfs_version=4.18
xla_version=2.9.0
oldest_python=3.10
newest_python=3.15
test_packages=(numpy safetensors cloudpickle psutil 'filelock>=3.30' tqdm pytest pytest-xdist pytest-timeout hypothesis scikit-learn)
export PIP_DISABLE_PIP_VERSION_CHECK=1

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_system() {
    local package missing=()
    for package in slurmctld slurmd slurm-client munge openmpi-bin iproute2 cmake g++ make; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing ${missing[*]}"
    as_root apt-get update -qq
    (
        # Debian starts a daemon on installing it, unless this policy file forbids that.
        policy=/usr/sbin/policy-rc.d
        if [ ! -e $policy ]; then
            trap 'as_root rm -f $policy' EXIT
            printf '#!/bin/sh\nexit 101\n' | as_root tee $policy >/dev/null
            as_root chmod +x $policy
        fi
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
    )
    if [ -d /run/systemd/system ]; then
        for package in "${missing[@]}"; do
            case $package in slurmctld | slurmd | munge) as_root systemctl disable "$package" ;; esac
        done
    fi
}

install_s3() {
    local env=$cache/seaweedfs-$seaweedfs_version
    if [ ! -x "$env/bin/weed" ]; then
        command -v micromamba >/dev/null || { echo "The S3 server comes from conda-forge. Install micromamba." >&2 && exit 1; }
        rm -rf "$env"
        micromamba create -q -y -p "$env" --override-channels -c conda-forge "seaweedfs=$seaweedfs_version"
    fi
    ln -sf "$env/bin/weed" .venv/bin/weed
}

install_horovod() {
    # The extension is compiled against one torch and one Python, so each pair has its own wheel.
    local key wheels
    key=$("$python" -c 'import importlib.metadata as m, sys; print(sys.implementation.cache_tag, m.version("torch"), sep="-torch-")')
    wheels=$cache/horovod-$horovod_version-$key-$(uname -m)
    [ "$(cat .venv/horovod-build 2>/dev/null)" != "$wheels" ] || return 0

    "$python" -m pip install -q setuptools wheel cloudpickle psutil pyyaml packaging cffi
    if [ ! -d "$wheels" ]; then
        echo "Building Horovod $horovod_version (a few minutes, once)"
        rm -rf "$wheels.partial"
        mkdir "$wheels.partial"
        # Horovod asks for an older C++ than torch's headers need. No optimisation: this build is only for tests.
        printf '#!/bin/sh\nexec g++ "$@" -std=c++20 -O0 -g0\n' >"$cache/horovod-c++"
        chmod +x "$cache/horovod-c++"
        # Most of the time goes into parsing the same headers for each file. Gloo's files cannot be compiled as one.
        echo 'cmake_language(DEFER CALL set_target_properties pytorch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)' \
            >"$cache/horovod-unity.cmake"
        echo 'set(CMAKE_PROJECT_horovod_INCLUDE "${CMAKE_CURRENT_LIST_DIR}/horovod-unity.cmake")' >"$cache/horovod.cmake"
        CXX=$cache/horovod-c++ CMAKE_TOOLCHAIN_FILE=$cache/horovod.cmake MAKEFLAGS=-j$(nproc) \
            HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 \
            HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
            "$python" -m pip wheel -q --no-build-isolation --no-cache-dir --no-deps \
            --wheel-dir "$wheels.partial" "horovod==$horovod_version"
        mv "$wheels.partial" "$wheels"
    fi
    [ -z "${BUILD_ONLY:-}" ] || return 0
    "$python" -m pip install -q --force-reinstall --no-deps "$wheels"/horovod-*.whl
    "$python" -c 'import horovod.torch as hvd; assert hvd.gloo_built()'
    echo "$wheels" >.venv/horovod-build
}

install_xla() {
    local env=$cache/xla-$xla_version-python-$oldest_python
    if [ ! -e "$env/has-torch" ]; then
        echo "Making the XLA environment (a few minutes, once)"
        rm -rf "$env"
        # conda-forge has a CPU build of torch 2.9. PyPI's brings several gigabytes of CUDA.
        if ! { command -v micromamba >/dev/null &&
            micromamba create -q -y -p "$env" --override-channels -c conda-forge \
                python=$oldest_python 'pytorch=2.9.1=cpu_generic*' pip; }; then
            rm -rf "$env"
            "$python" -m uv venv -q --seed --python $oldest_python "$env"
            "$env/bin/python" -m pip install -q "torch==$xla_version"
        fi
        touch "$env/has-torch"
    fi
    # Never the `tpu` extra: libtpu looks for a cloud metadata server.
    local wanted=("torch-xla==$xla_version" "${test_packages[@]}")
    if [ "$(cat "$env/has-packages" 2>/dev/null)" != "${wanted[*]}" ]; then
        "$env/bin/python" -m pip install -q "${wanted[@]}"
        # torch_xla links to libpython, and looks for it only in the system's folders and in this one.
        local found_in=$env/lib/python$oldest_python/site-packages/torch_xla/lib
        mkdir -p "$found_in"
        ln -sf "$("$env/bin/python" -c 'import sys; print(sys.base_prefix)')/lib/libpython$oldest_python.so.1.0" "$found_in"
        PJRT_DEVICE=CPU "$env/bin/python" -c 'import torch, torch_xla; assert torch.ones(2, device="xla").sum().item() == 2'
        echo "${wanted[*]}" >"$env/has-packages"
    fi
    ln -sfn "$env" .venv-xla
}

install_newest() {
    local interpreter=$newest_python env=$cache/python-$newest_python
    if command -v micromamba >/dev/null; then # otherwise uv finds or downloads that Python
        interpreter=$env/bin/python
        [ -x "$interpreter" ] || micromamba create -q -y -p "$env" --override-channels -c conda-forge python=$newest_python
    fi
    "$python" -m uv venv -q --allow-existing --python "$interpreter" .venv-newest
    # Nothing is pinned: this is what a user's `pip install` takes today.
    "$python" -m uv pip install -q --python .venv-newest --upgrade torch "${test_packages[@]}" transformers pip hatchling
    .venv-newest/bin/python -c 'import platform, torch; print("Python", platform.python_version(), "torch", torch.__version__)'
}

[ $# -gt 0 ] || set -- system s3 horovod xla
for part in "$@"; do
    case $part in
    system | s3 | horovod | xla | newest) ;;
    *) echo "Unknown part '$part'. Choose from: system, s3, horovod, xla, newest." >&2 && exit 2 ;;
    esac
done
[ -x "$python" ] || { echo "There is no ./.venv yet. 'make test-backends' makes it and then runs this script." >&2 && exit 1; }
mkdir -p "$cache"
for part in "$@"; do
    # Two checkouts may share the cache.
    (flock 9 && "install_$part") 9>"$cache/$part.lock"
done
