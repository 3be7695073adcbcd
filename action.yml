name: eaglekit
description: Gate an EAGLE drafter on its measured acceptance, recording the target only when the cached trace is stale.
inputs:
  target:
    description: The target, as a folder or a Hub id. Pin it with @commit.
    required: true
  draft:
    description: The drafter, as a folder or a Hub id.
    required: true
  engine:
    description: Measure this engine's reading, such as vllm@0.35.
    default: ""
  taps:
    description: More boundaries to record, for an engine that taps others than the drafter's; or `all`.
    default: ""
  prompts:
    description: A prompt file. By default, the built-in set.
    default: ""
  limit:
    description: Use only the first prompts.
    default: ""
  max-new-tokens:
    description: The longest answer.
    default: ""
  k:
    description: Tokens drafted in each round.
    default: "3"
  min-acceptance-length:
    description: Fail under this.
    default: ""
  baseline:
    description: A stored JSON report to compare with.
    default: ""
  reports:
    description: The folder for report.json, .md, .xml, .sarif and .html.
    default: eaglekit-reports
  install:
    description: Set to false if eaglekit is installed already.
    default: "true"
outputs:
  acceptance-length:
    description: The measured acceptance length.
    value: ${{ steps.validate.outputs.acceptance-length }}
runs:
  using: composite
  steps:
    - name: Install eaglekit
      if: inputs.install == 'true'
      shell: bash
      run: python -m pip install "$GITHUB_ACTION_PATH"
    - name: Restore the trace
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/eaglekit.trace
        key: eaglekit-${{ inputs.target }}-${{ github.run_id }}
        restore-keys: eaglekit-${{ inputs.target }}-
    # A restored trace of the same target, prompts and settings is kept; any other is replaced.
    - name: Record the target
      id: record
      shell: bash
      env:
        TARGET: ${{ inputs.target }}
        DRAFT: ${{ inputs.draft }}
        TAPS: ${{ inputs.taps }}
        PROMPTS: ${{ inputs.prompts }}
        LIMIT: ${{ inputs.limit }}
        NEW_TOKENS: ${{ inputs.max-new-tokens }}
        K: ${{ inputs.k }}
      run: |
        eaglekit record --target="$TARGET" --draft="$DRAFT" -k "$K" --out "$RUNNER_TEMP/eaglekit.trace" ${TAPS:+"--taps=$TAPS"} \
          ${PROMPTS:+"--prompts=$PROMPTS"} ${LIMIT:+"--limit=$LIMIT"} ${NEW_TOKENS:+"--max-new-tokens=$NEW_TOKENS"} \
          --report "$RUNNER_TEMP/eaglekit-record.json"
        reused=$(python -c 'import json, sys; print(json.load(sys.stdin)["trace"]["reused"])' < "$RUNNER_TEMP/eaglekit-record.json")
        echo "reused=$reused" >> "$GITHUB_OUTPUT"
    - name: Save the trace
      if: steps.record.outputs.reused == 'False'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/eaglekit.trace
        key: eaglekit-${{ inputs.target }}-${{ github.run_id }}-${{ github.run_attempt }}
    - name: Validate the drafter
      id: validate
      shell: bash
      env:
        DRAFT: ${{ inputs.draft }}
        ENGINE: ${{ inputs.engine }}
        K: ${{ inputs.k }}
        FLOOR: ${{ inputs.min-acceptance-length }}
        BASELINE: ${{ inputs.baseline }}
        REPORTS: ${{ inputs.reports }}
      run: |
        status=0
        eaglekit validate --trace "$RUNNER_TEMP/eaglekit.trace" --draft="$DRAFT" -k "$K" \
          ${ENGINE:+"--engine=$ENGINE"} ${FLOOR:+"--min-acceptance-length=$FLOOR"} ${BASELINE:+"--baseline=$BASELINE"} \
          --report="$REPORTS/report."{json,md,xml,sarif,html} || status=$?
        cat "$REPORTS/report.md" >> "$GITHUB_STEP_SUMMARY"
        length=$(python -c 'import json, sys; print(json.load(sys.stdin).get("acceptance", {}).get("acceptance_length", ""))' < "$REPORTS/report.json")
        echo "acceptance-length=$length" >> "$GITHUB_OUTPUT"
        exit "$status"
