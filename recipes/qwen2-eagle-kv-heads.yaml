# A Qwen2 EAGLE-1 drafter, which no vLLM release registers, with biases and more kv heads than its target.
# Averaging the drafter's heads would be lossy, so the target's are repeated in an overlay.
# Put your drafter in `draft`, and pin the target with @commit.
version: 1
status: Not run on these models. The tests run its steps on tiny stand-ins.
name: qwen2-eagle
draft: ./drafters/qwen2-7b-eagle
target: Qwen/Qwen2-7B-Instruct
output: ../out/qwen2-eagle
convert:
  engines: [vllm@0.11, vllm@0.36]
  kv_heads: target
  target_out: ../out/qwen2-target
gates:
  min_acceptance_length: 1.8
