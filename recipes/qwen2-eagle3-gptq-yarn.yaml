# EAGLE-3 on a GPTQ target whose context is stretched with YaRN. vLLM 0.11 reads the ignore list from the target.
# Put your drafter in `draft`, and pin the target with @commit.
version: 1
status: Not run on these models. The tests run its steps on tiny stand-ins.
name: qwen2-eagle3-gptq
draft: ./drafters/qwen2.5-7b-eagle3
target: Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4
output: ../out/qwen2-eagle3-gptq
serving:
  hf_overrides:
    rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
convert:
  engines: [vllm@0.11, vllm@0.36]
  target_out: ../out/qwen2-gptq-target
gates:
  min_acceptance_length: 1.8
