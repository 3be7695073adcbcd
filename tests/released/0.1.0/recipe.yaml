version: 1
target: ./target
draft: ./eagle3
output: published
trace: greedy.trace
overrides: {taps: [2, 4, 5]}
convert: {engines: [vllm, sglang]}
decoding: {k: 3}
runtime: {device: cpu}
gates: {min_acceptance_length: 1.1, baseline: baseline.json, tolerance: 0.03}
