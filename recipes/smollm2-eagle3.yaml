version: 1
status: Run. It passes on a CPU in under a minute.
name: smollm2-eagle3
draft: ../examples/smollm2-eagle3
target: HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
output: ../out/smollm2-eagle3-release
overrides:
  taps: [2, 15, 27]
convert:
  engines: [vllm, sglang, llamacpp]
prompts:
  limit: 40
decoding:
  k: 3
  max_new_tokens: 64
gates:
  min_acceptance_length: 1.4
  min_position_rates: [0.3]
