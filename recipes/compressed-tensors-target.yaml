# A plain drafter on a compressed-tensors target, for every vLLM profile. Pin both models with @commit.
version: 1
status: Not run on these models. The tests run its steps on tiny stand-ins.
name: llama3.1-w8a8
draft: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
target: RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w8a8
output: ../out/llama3.1-w8a8-eagle3
convert:
  engines: [vllm@0.11, vllm@0.32, vllm@0.36]
  target_out: ../out/llama3.1-w8a8-target
gates:
  min_acceptance_length: 2.4
