#!/bin/sh
# Packs what the build folder $1 holds, and the GPU's tests, as $1/nanhunt-gpu.tar.xz. $2 is pip.
set -eu

build=$1
pip=$2
root=$(dirname "$0")/..
bundle=$build/nanhunt-gpu
limit=40000000

rm -rf "$bundle"
mkdir -p "$bundle/bin" "$bundle/lib/nanhunt" "$bundle/python" "$bundle/docs"
cp "$build/nanhunt" "$build/tests/cpp/kernels_test" "$build/tests/cpp/replay_timer" "$bundle/bin"
cp "$build/libnanhunt_cuda.so" "$bundle/lib/nanhunt"
cp "$build/tests/libemulated_cuda.so" "$bundle/lib"
strip "$bundle"/bin/* "$bundle"/lib/*.so "$bundle"/lib/nanhunt/*.so
cp "$root"/tests/gpu/*.py "$bundle"
cp -R "$root/docs/causes" "$root/docs/primitives.md" "$bundle/docs"
cp -R "$root/python/nanhunt" "$bundle/python"

# The machine's Python is unknown, and the extensions for all of them can share one folder.
for python in 3.10 3.11 3.12 3.13 3.14; do
  wheel=$build/xxhash-$python
  [ -d "$wheel" ] || "$pip" install --quiet --disable-pip-version-check --no-compile --no-deps \
    --only-binary :all: --platform manylinux2014_x86_64 --python-version "$python" \
    --target "$wheel" xxhash
  cp -R "$wheel"/xxhash* "$bundle/python"
done

if ldd "$bundle"/bin/* | grep -E 'hdf5|openblas|gfortran'; then
  echo "The bundle would need these libraries. Install their static archives, and build again." >&2
  exit 1
fi
XZ_OPT=-1 tar -C "$build" --exclude __pycache__ -cJf "$bundle.tar.xz" nanhunt-gpu
size=$(wc -c <"$bundle.tar.xz")
echo "$bundle.tar.xz: $size bytes"
[ "$size" -lt "$limit" ]
