# Put a base model's MTP head back on a fine-tune of it, and keep the result only if both engines would accept enough.
# Put your model in `target`, pin the base with @commit, and name your own traffic in `prompts.file`.
version: 1
status: Not run on these models. The tests run its steps on tiny stand-ins.
name: qwen3.5-with-head
draft: Qwen/Qwen3.5-9B
target: ./models/qwen3.5-9b-fine-tuned
output: ../out/qwen3.5-with-head
convert:
  engines: [vllm, sglang]
gates:
  min_acceptance_length: 2.0
