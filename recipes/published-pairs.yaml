# The pairs in vLLM's own tests. The figure beside each is vLLM's, not ours; each floor is 5% under it.
# Put MT-Bench's question.jsonl beside this file as mt_bench.jsonl, and pin every model with @commit.
version: 1
status: Not run on these models. The tests run its steps on tiny stand-ins.
prompts:
  file: mt_bench.jsonl
  limit: 80
decoding:
  k: 3
  max_new_tokens: 256
drafters:
  - name: llama3.1-eagle  # 2.296
    target: meta-llama/Llama-3.1-8B-Instruct
    draft: yuhuili/EAGLE-LLaMA3.1-Instruct-8B
    output: ../out/llama3.1-eagle
    gates: {min_acceptance_length: 2.18}
  - name: llama3.1-eagle3  # 2.811
    target: meta-llama/Llama-3.1-8B-Instruct
    draft: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
    output: ../out/llama3.1-eagle3
    gates: {min_acceptance_length: 2.67}
  - name: llama3.1-speculator  # 2.60
    target: meta-llama/Llama-3.1-8B-Instruct
    draft: RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3
    output: ../out/llama3.1-speculator
    gates: {min_acceptance_length: 2.47}
  - name: qwen3-speculator  # 2.26
    target: Qwen/Qwen3-8B
    draft: RedHatAI/Qwen3-8B-speculator.eagle3
    output: ../out/qwen3-speculator
    gates: {min_acceptance_length: 2.15}
  - name: gpt-oss-speculator  # 2.56
    target: openai/gpt-oss-20b
    draft: RedHatAI/gpt-oss-20b-speculator.eagle3
    output: ../out/gpt-oss-speculator
    gates: {min_acceptance_length: 2.43}
