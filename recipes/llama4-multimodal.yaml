# Llama 4 EAGLE under pipeline parallelism: the embedding comes from the language model, and stays in the file.
# Put your drafter in `draft`, pin the target with @commit, and name prompts with images in `prompts.file`.
version: 1
status: Not run on these models. The tests run its steps on tiny stand-ins.
name: llama4-eagle
draft: ./drafters/llama4-scout-eagle
target: meta-llama/Llama-4-Scout-17B-16E-Instruct
output: ../out/llama4-eagle
serving:
  pipeline_parallel: true
convert:
  engines: [vllm@0.36]
gates:
  min_acceptance_length: 1.8
