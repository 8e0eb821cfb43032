#!/bin/bash
# The step of the GitHub Action. action.yml describes its inputs.
set -euo pipefail

refuse() {
  echo "::error title=nanhunt::$1"
  exit 2
}

command -v nanhunt >/dev/null || refuse "nanhunt is not on PATH; install it in an earlier step"
[[ $INPUT_COMMAND =~ ^(bisect|audit|diff)$ ]] || refuse "command must be bisect, audit or diff"
for flag in "$INPUT_ALLOW_EMPTY" "$INPUT_FAIL_ON_FINDING"; do
  [[ $flag == true || $flag == false ]] || refuse "allow-empty and fail-on-finding must be true or false"
done

reports=$INPUT_REPORT_FOLDER/nanhunt
mkdir -p -- "$INPUT_REPORT_FOLDER"
arguments=(
  --format github
  --source-root "$GITHUB_WORKSPACE"
  --report "markdown=$GITHUB_STEP_SUMMARY"
  --report "html=$reports.html"
  --report "json=$reports.json"
  --report "sarif=$reports.sarif"
  --report "junit=$reports.xml"
)
if [[ $INPUT_COMMAND != diff ]]; then
  arguments+=(--report "patch=$reports.patch")
  if [[ $INPUT_ALLOW_EMPTY == true ]]; then
    arguments+=(--allow-empty)
  fi
fi
if [[ -n $INPUT_BASELINE ]]; then
  arguments+=(--baseline "$INPUT_BASELINE")
fi
arguments+=(--)
while IFS= read -r trace; do
  if [[ -n $trace ]]; then
    arguments+=("$trace")
  fi
done <<<"$INPUT_TRACES"

status=0
nanhunt "$INPUT_COMMAND" "${arguments[@]}" || status=$?
case $status in
  0) verdict=clean ;;
  1) verdict=found ;;
  3) verdict=inconclusive ;;
  *) exit "$status" ;;
esac
printf 'verdict=%s\nsarif=%s\n' "$verdict" "$reports.sarif" >>"$GITHUB_OUTPUT"
if [[ $INPUT_FAIL_ON_FINDING == true ]]; then
  exit "$status"
fi
