name: nanhunt
description: Explains a training run that went NaN, audits a healthy one, or compares two, from their traces.

inputs:
  command:
    description: bisect, to explain a failed run; audit, to look for traps in a healthy one; or diff, to compare two.
    default: bisect
  traces:
    description: Traces or folders of them, one on each line. For diff, the two runs.
    default: nanhunt-traces
  baseline:
    description: For audit, the file of accepted traps.
    default: ""
  allow-empty:
    description: Pass if there is no trace and no run log, as when the job never got to the training. Not for diff.
    default: "true"
  fail-on-finding:
    description: Fail the step if the verdict is found or inconclusive.
    default: "true"
  report-folder:
    description: Where to write nanhunt.html, nanhunt.json, nanhunt.sarif, nanhunt.xml and, except for diff, nanhunt.patch.
    default: nanhunt-report
  artifact-name:
    description: The name under which to upload that folder. Empty for no upload.
    default: nanhunt-report

outputs:
  verdict:
    description: clean, found or inconclusive. For diff, runs that differ by rounding alone are clean.
    value: ${{ steps.nanhunt.outputs.verdict }}
  sarif:
    description: The path of the SARIF report.
    value: ${{ steps.nanhunt.outputs.sarif }}

runs:
  using: composite
  steps:
    # The inputs go through the environment, so that none is read as shell code.
    - id: nanhunt
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/action/run.sh"
      env:
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_TRACES: ${{ inputs.traces }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_ALLOW_EMPTY: ${{ inputs.allow-empty }}
        INPUT_FAIL_ON_FINDING: ${{ inputs.fail-on-finding }}
        INPUT_REPORT_FOLDER: ${{ inputs.report-folder }}
    - if: always() && steps.nanhunt.outputs.verdict != '' && inputs.artifact-name != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact-name }}
        path: ${{ inputs.report-folder }}
