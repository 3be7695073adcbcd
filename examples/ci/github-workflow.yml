# Copy to .github/workflows/. It expects eaglekit's source in ./eaglekit, as a submodule or a second checkout;
# `uses: OWNER/REPOSITORY@TAG` works too, with the repository that you get eaglekit from.
name: drafter
on: [push]
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          submodules: true
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - id: gate
        uses: ./eaglekit
        with:
          target: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
          draft: drafter
          engine: vllm@0.36
          min-acceptance-length: "1.4"
          args: --stop-early
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: eaglekit-${{ steps.gate.outputs.acceptance-length }}
          path: eaglekit-reports
