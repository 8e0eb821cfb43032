#!/bin/sh
# Makes a Python environment in $1 with the packages of the file $2, unless it already has them.
set -eu

environment=$1
requirements=$2
if cmp -s "$requirements" "$environment/installed.txt"; then
  exit 0
fi

echo "Installing the packages of $requirements into $environment"
[ -x "$environment/bin/pip" ] || python3 -m venv "$environment"
# uv installs the frameworks several times faster than pip, but reads none of pip's settings.
"$environment/bin/pip" install --quiet --disable-pip-version-check uv
index=${PIP_INDEX_URL:-$("$environment/bin/pip" config get global.index-url 2>/dev/null || true)}
"$environment/bin/uv" pip install --quiet --native-tls --python "$environment/bin/python" \
  ${index:+--default-index "$index"} --requirements "$requirements"
cp "$requirements" "$environment/installed.txt"
