#!/bin/sh
# Makes a Python environment in $1 with the packages of the file $2, unless it already has them.
# With --upgrade as $3, it takes the newest releases that the file allows.
set -eu

environment=$1
requirements=$2
installed=$environment/installed-$(basename "$requirements")
if [ -z "${3:-}" ] && cmp -s "$requirements" "$installed"; then
  exit 0
fi

echo "Installing the packages of $requirements into $environment"
[ -x "$environment/bin/pip" ] || python3 -m venv "$environment"
# uv installs the frameworks several times faster than pip, but reads none of pip's settings.
# It is pinned, since its options change between releases.
"$environment/bin/pip" install --quiet --disable-pip-version-check uv==0.14.0
index=${PIP_INDEX_URL:-$("$environment/bin/pip" config get global.index-url 2>/dev/null || true)}
"$environment/bin/uv" pip install --quiet --system-certs --python "$environment/bin/python" \
  ${index:+--default-index "$index"} --requirements "$requirements" ${3:-}
cp "$requirements" "$installed"
