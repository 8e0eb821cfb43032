#!/bin/sh
# Installs the system packages that are missing: those to build with, and with `test` or `fuzz`
# what those need. Where there is no apt, it only lists them.
set -eu

packages="g++ cmake ninja-build ccache libhdf5-dev libaec-dev zlib1g-dev libopenblas-dev
  libcli11-dev nlohmann-json3-dev libxxhash-dev"
if [ "${1:-}" = test ]; then
  packages="$packages doctest-dev clang-format clang-tidy mandoc hdf5-tools zsh chromium
    dpkg-dev file git python3 python3-venv"
elif [ "${1:-}" = fuzz ]; then
  packages="clang libclang-rt-dev"
fi

if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
  echo "nanhunt needs your system's equivalents of these Debian packages:" $packages
  exit 0
fi

missing=""
for package in $packages; do
  if [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
    missing="$missing $package"
  fi
done
[ -n "$missing" ] || exit 0

as_root=""
if [ "$(id -u)" != 0 ]; then
  if ! command -v sudo >/dev/null; then
    echo "These packages are missing. Install them as root: apt-get install$missing" >&2
    exit 1
  fi
  as_root=sudo
fi
echo "Installing the missing system packages:$missing"
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
