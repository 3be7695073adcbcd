name: eaglekit
description: Gate a drafter on its measured acceptance, recording the target only when the cached trace is stale.
inputs:
  target:
    description: The target, as a folder or a Hub id. Pin it with @commit.
    required: true
  draft:
    description: The drafter, as a folder or a Hub id.
    required: true
  engine:
    description: Measure this engine's reading, such as vllm@0.36. Without it, the newest vLLM or SGLang must serve the files.
    default: ""
  taps:
    description: More layer ids to record, for an engine that reads others than the drafter's; or `all`.
    default: ""
  prompts:
    description: A prompt file. By default, the built-in set. The cached trace is as private as this file.
    default: ""
  limit:
    description: Use only the first prompts.
    default: ""
  max-new-tokens:
    description: The longest answer.
    default: ""
  k:
    description: Tokens drafted in each round. By default the baseline's; or else a block drafter's own, or 3.
    default: ""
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
      run: python -m pip install "${GITHUB_ACTION_PATH}[grammar]"
    - name: Restore the trace
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/eaglekit.trace
        key: eaglekit-${{ inputs.target }}-${{ github.run_id }}
        restore-keys: eaglekit-${{ inputs.target }}-
    # A restored trace of the same target, prompts and settings is kept; any other is replaced.
    - name: Record the target and validate the drafter
      id: validate
      shell: bash
      env:
        INPUT_TARGET: ${{ inputs.target }}
        INPUT_DRAFT: ${{ inputs.draft }}
        INPUT_ENGINE: ${{ inputs.engine }}
        INPUT_TAPS: ${{ inputs.taps }}
        INPUT_PROMPTS: ${{ inputs.prompts }}
        INPUT_LIMIT: ${{ inputs.limit }}
        INPUT_MAX_NEW_TOKENS: ${{ inputs.max-new-tokens }}
        INPUT_K: ${{ inputs.k }}
        INPUT_MIN_ACCEPTANCE_LENGTH: ${{ inputs.min-acceptance-length }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_REPORTS: ${{ inputs.reports }}
      run: eaglekit action "$RUNNER_TEMP/eaglekit.trace"
    - name: Save the trace
      if: always() && steps.validate.outputs.reused == 'False'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/eaglekit.trace
        key: eaglekit-${{ inputs.target }}-${{ github.run_id }}-${{ github.run_attempt }}
