# It expects eaglekit's source in ./eaglekit, as a submodule.
drafter:
  image: python:3.12
  variables:
    GIT_SUBMODULE_STRATEGY: normal
    TARGET: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
    DRAFT: drafter
  cache: # the trace is as private as the prompts that it was recorded from
    key: eaglekit-trace
    paths: [eaglekit.trace]
    when: always
  before_script:
    - python -m pip install ./eaglekit
  script:
    - eaglekit record --target "$TARGET" --draft "$DRAFT" --out eaglekit.trace --overwrite --report report.xml --report report.html
    - eaglekit validate --trace eaglekit.trace --draft "$DRAFT" --min-acceptance-length 1.4 --overwrite --report report.xml --report report.html
  artifacts:
    when: always
    paths: [report.html]
    reports:
      junit: report.xml
