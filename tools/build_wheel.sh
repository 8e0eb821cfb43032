#!/bin/sh
# Builds the manylinux wheel into the folder $1, with a toolchain from conda-forge that is kept in
# the folder $2. $3 is micromamba, mamba or conda.
set -eu

output=$1
toolchain=$2
conda=$3
root=$(cd "$(dirname "$0")/.." && pwd)
# The sysroot decides which glibc the command needs. All else is linked statically.
glibc=2.28
linked="hdf5-static=1.12.2 libaec zlib openblas cli11 nlohmann_json xxhash"
packages="gxx_linux-64=13 sysroot_linux-64=$glibc python=3.12 pip cmake ninja patchelf $linked"

if [ "$(cat "$toolchain/installed.txt" 2>/dev/null)" != "$packages" ]; then
  "$conda" create --yes --quiet --prefix "$toolchain" --override-channels --channel conda-forge \
    $packages "libopenblas=*=pthreads*"
  "$toolchain/bin/pip" install --quiet auditwheel scikit-build-core
  # A package's licence is only in the download cache, which may be cleared later.
  for package in $linked; do
    folder=$("$toolchain/bin/python" -c \
      'import json, sys; print(json.load(open(sys.argv[1]))["extracted_package_dir"])' \
      "$toolchain/conda-meta/${package%=*}"-[0-9]*.json)
    mkdir -p "$toolchain/notices"
    find "$folder/info/licenses" -type f -exec cat {} + >"$toolchain/notices/${package%=*}"
  done
  echo "$packages" >"$toolchain/installed.txt"
fi

# conda-forge has no archives of libaec. The system's need nothing of a newer glibc.
aec=$(cc -print-file-name=libaec.a)
sz=$(cc -print-file-name=libsz.a)

built=$(mktemp -d)
trap 'rm -rf "$built"' EXIT
export PATH="$toolchain/bin:$PATH"
export CC=x86_64-conda-linux-gnu-gcc CXX=x86_64-conda-linux-gnu-g++
export LDFLAGS="-static-libstdc++ -static-libgcc"
# The CUDA plug-in needs cuBLAS, which a manylinux wheel may not leave to the system.
pip wheel --no-deps --no-build-isolation --wheel-dir "$built" "$root" \
  --config-settings cmake.define.NANHUNT_CUDA=OFF \
  --config-settings cmake.define.HDF5_aec_LIBRARY="$aec" \
  --config-settings cmake.define.HDF5_sz_LIBRARY="$sz" \
  --config-settings cmake.define.NANHUNT_NOTICES="$toolchain/notices" \
  --config-settings cmake.define.CMAKE_FIND_ROOT_PATH="$toolchain" \
  --config-settings cmake.define.CMAKE_FIND_ROOT_PATH_MODE_LIBRARY=ONLY \
  --config-settings cmake.define.CMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY \
  --config-settings cmake.define.CMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY \
  --config-settings cmake.define.CMAKE_PREFIX_PATH="$toolchain"
auditwheel repair --plat "manylinux_$(echo $glibc | tr . _)_x86_64" --only-plat \
  --wheel-dir "$output" "$built"/*.whl
