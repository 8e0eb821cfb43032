# A nightly training run that explains itself. Copy this to .github/workflows/.
# It expects nanhunt as a submodule in third_party/nanhunt.
name: nightly

on:
  schedule:
    - cron: "0 3 * * *"
  workflow_dispatch:

permissions:
  # In a private repository the upload to code scanning also reads the workflow's run.
  actions: read
  contents: read
  security-events: write

jobs:
  train:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          third_party/nanhunt/tools/system_packages.sh
          pip install third_party/nanhunt/ -r requirements.txt
      - name: Train
        run: nanhunt record --keep-every 1000 -- python train.py

      - name: Explain any failure
        id: bisect
        if: ${{ !cancelled() }}
        uses: ./third_party/nanhunt
      # An alert closes when a later upload lacks it, so a training that ends well uploads too.
      - name: Show it in code scanning
        if: success() || steps.bisect.outputs.verdict == 'found'
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: ${{ steps.bisect.outputs.sarif }}

      - name: Look for traps in the healthy run
        uses: ./third_party/nanhunt
        with:
          command: audit
          fail-on-finding: false
          report-folder: nanhunt-audit
          artifact-name: nanhunt-audit
