name: eaglekit
description: Gate a drafter on its measured acceptance, from a given trace or by recording the target once into the cache.
inputs:
  draft:
    description: The drafter, as a folder or a Hub id. A recipe may name it instead.
    default: ""
  target:
    description: The target, as a folder or a Hub id. Pin it with @commit. A trace needs none, and a recipe may name it.
    default: ""
  trace:
    description: A recorded trace, as a path or hf://OWNER/NAME[@REVISION]/FILE. The target then never runs, and nothing is cached.
    default: ""
  hf-token:
    description: A Hugging Face token that can read a private trace, drafter or target. By default, the job's HF_TOKEN.
    default: ""
  recipe:
    description: A recipe to run. The other inputs take the place of its values.
    default: ""
  args:
    description: Any other options of `eaglekit validate`, such as `--stop-early --temperature 0.7`. They are split as a shell would, and nothing in them is expanded or run.
    default: ""
  engine:
    description: Measure this engine's reading, such as vllm@0.36. Without it, the newest vLLM or SGLang must serve the files.
    default: ""
  taps:
    description: More layer ids to keep in the cached trace, for later drafters; or `all`.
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
      if: inputs.trace == ''
      uses: actions/cache/restore@v6
      with:
        path: ${{ runner.temp }}/eaglekit/traces
        key: eaglekit-${{ inputs.target }}${{ inputs.recipe }}-${{ github.run_id }}
        restore-keys: eaglekit-${{ inputs.target }}${{ inputs.recipe }}-
    # A restored trace of the same target, prompts and settings is kept; any other is replaced.
    - name: Record the target and validate the drafter
      id: validate
      shell: bash
      env:
        INPUT_TARGET: ${{ inputs.target }}
        INPUT_DRAFT: ${{ inputs.draft }}
        INPUT_TRACE: ${{ inputs.trace }}
        INPUT_HF_TOKEN: ${{ inputs.hf-token }}
        INPUT_RECIPE: ${{ inputs.recipe }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_ENGINE: ${{ inputs.engine }}
        INPUT_TAPS: ${{ inputs.taps }}
        INPUT_PROMPTS: ${{ inputs.prompts }}
        INPUT_LIMIT: ${{ inputs.limit }}
        INPUT_MAX_NEW_TOKENS: ${{ inputs.max-new-tokens }}
        INPUT_K: ${{ inputs.k }}
        INPUT_MIN_ACCEPTANCE_LENGTH: ${{ inputs.min-acceptance-length }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_REPORTS: ${{ inputs.reports }}
      run: eaglekit action "$RUNNER_TEMP/eaglekit"
    - name: Save the trace
      if: always() && steps.validate.outputs.reused == 'False'
      uses: actions/cache/save@v6
      with:
        path: ${{ runner.temp }}/eaglekit/traces
        key: eaglekit-${{ inputs.target }}${{ inputs.recipe }}-${{ github.run_id }}-${{ github.run_attempt }}
