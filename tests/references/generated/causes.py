"""Which finding accounts for which of the engines' exceptions. One that has no row here agrees with nothing.

A row holds a pattern of the failure, as `error [function that raised it]`; the finding's code; and a pattern of its
message, in which `{0}`, `{1}` stand for what the first pattern captured.
"""

import re

from eaglekit import Code

_SIZE = r"torch.Size\((\[[\d, ]+\])\)"
_CLASSES = [
    (r"Model architectures \['Eagle3DeepSeekMTPModel'\]", Code.ENGINE_CONFIG, "for an MTP head"),
    (r"Model architectures \['(\w+)'.* are not supported", Code.ARCHITECTURE, "looks for {0},"),
    (r"Cannot find model module. '(\w+)' is not", Code.ARCHITECTURE, "under {0}"),
    (r"org_vocab_size=", Code.ARCHITECTURE, "under LlamaForCausalLM."),  # an ordinary model, given a smaller head
    # vLLM builds DeepSeek-V4's drafter for every name that is not DSpark's.
    (r"'hc_mult' \[dspark|DeepSeek-V4 speculative", Code.ARCHITECTURE, "looks for|for DeepSeek-V4's drafter"),
    (r"'(\w+)' object has no attribute 'sample_from_anchor'", Code.ARCHITECTURE, "no dspark drafter under {0}"),
    (r"Expected one of: {'eagle3'", Code.ARCHITECTURE, "rejects the speculators type"),
    (r"Unsupported model_type (\w+) for Eagle3", Code.ARCHITECTURE, "not {0}"),
    (r"does not support EAGLE3 interface", Code.UNTAPPABLE, "takes no"),
    (r"'(\w+)ForCausalLM' object has no attribute 'get_embed_and_head'", Code.NO_SHARED_TABLES, "(?i)of a {0} target"),
    (r"object has no attribute 'lm_head'", Code.NO_SHARED_TABLES, "finds no head"),
]
_CONFIGS = [
    (r"(?:KeyError: '|has model type `)(\w+)", Code.ENGINE_CONFIG, "model_type {0},"),
    (r"Should have a `model_type` key", Code.ENGINE_CONFIG, "speculators_config|without model_type"),
    (r"not a multiple of the number of attention heads \((\d+)", Code.ENGINE_CONFIG, "{0} heads do not divide"),
    (r"for \*: 'NoneType' and 'int' \[\w+eagle3\.__init__", Code.ENGINE_CONFIG, "target_hidden_size: null"),
    (r"Config' object has no attribute '(\w+)'", Code.ENGINE_CONFIG, "needs {0} in the config"),
    (r"'SpeculatorsConfig' object has no attribute '(\w+)'", Code.ENGINE_CONFIG, "no default for {0}"),
    (r"Fatal Python error: Floating point exception", Code.KV_GEOMETRY, "divides the target"),
    (r"Unsupported activation: (\w+)", Code.ENGINE_OPTION, "hidden_act {0}"),
    (r"out of bounds for layer_types", Code.ENGINE_CONFIG, "indexes layer_types"),
    (r"should belong to the same kv cache group|mixed sliding/full", Code.ENGINE_OPTION, "different windows"),
    (r"should belong to the same kv cache group", Code.KV_GEOMETRY, "several cache groups"),
    (r"Runner V1 does not support: (dspark|DFlash candidate-head)", Code.ENGINE_OPTION, "only with the runner"),
    (r"Runner V2 requires Triton", Code.ENGINE_OPTION, "only with the runner|different windows"),
    (r"sliding.attention .*(a window size|sliding_window)", Code.ENGINE_CONFIG, "finds no window"),
    (r"sample_from_anchor=True is not supported", Code.ENGINE_OPTION, "refuses sample_from_anchor"),
    (r"attribute 'markov_rank'|requires markov_rank", Code.ENGINE_CONFIG, "markov_rank"),
    (r"requires q_lora_rank|named '\S+fused_qkv_a_proj'", Code.ENGINE_OPTION, "only with q_lora_rank"),
    (r"context_length \((\d+)\) is greater than the derived context_length \((\d+)", Code.CONTEXT, "{1}, .* {0}"),
    (r"_merge_trained_mask_embedding", Code.ENGINE_CONFIG, "mask_embedding.pt to state"),
    (r"File not found PATH, params.json", Code.METHOD_GUESSED, "params.json"),
    (r"PP \+ speculative|Pipeline parallelism currently only", Code.NO_PIPELINE, "pipeline"),
]
_TENSORS = [
    (r"no module or parameter named 'draft_id_to_target_id'", Code.ENGINE_TENSOR, "no parameter for .*d2t"),
    (r"no module or parameter named '(markov_head).gate_up_proj'", Code.ENGINE_TENSOR, "for {0}.gate_proj"),
    (r"no module or parameter named '([\w.]+)'", Code.ENGINE_TENSOR, r"no parameter for (.*[ .])?{0}\b"),
    (rf"load weights? (?:of size |\(){_SIZE}.*{_SIZE}", Code.ENGINE_TENSOR, "as {1}, not {0}"),
    (r"'VocabParallelEmbedding' object has no attribute 'weight'", Code.TIED_HEAD, "in place of tied"),
    (r"'vocab_size' expected int, got NoneType", Code.TIED_HEAD, "needs draft_vocab_size"),
]
_DRAFTING = [
    (r"index out of range in self \[\w+\.embedding", Code.ENGINE_VOCABULARY, "in the drafter's embedding"),
    (r"index out of range in self \[\w+\.embedding", Code.ENGINE_MAP, "d2t"),
    (r"out of bounds for dimension .*\.compute_logits", Code.ENGINE_MAP, "outside the vocabulary"),
    (r"expects (\d+) concatenated aux hidden features", Code.ENGINE_TAPS, "its fc takes {0}"),
    (r"size of tensor a .* must match .*\.propose", Code.ENGINE_TAPS, "gives three states"),
    (r"cannot be multiplied \(\d+x\d+ and (\d+)x.*eagle3\.forward", Code.ENGINE_TAPS, "its fc takes {0}"),
    (r"target_layer_ids\[\d+\]=-1", Code.ENGINE_TAPS, "cannot capture the embeddings"),
]
_HEADS = [
    (r"weights were not initialized|weights missing from|not found in weights", Code.MTP_HEAD_MISSING, "are missing"),
    (r"'(base_model)\b", Code.MTP_HEAD_MISSING, "not under {0}"),
    (r"KeyError: '\S+\.experts\.(gate_up|down)_proj'", Code.MTP_HEAD_MISSING, "stacked"),
    (r"modulo by zero|Only 1 nextn layer", Code.ENGINE_CONFIG, "count, which is 0"),
    (r"Linear' object has no attribute 'data'|weight_scale'", Code.QUANTIZATION_SCOPE, "hold them quantized"),
]
CAUSES = _CLASSES + _CONFIGS + _TENSORS + _DRAFTING + _HEADS


def explains(finding, failure):
    for pattern, code, message in CAUSES:
        found = finding.code is code and re.search(pattern, failure)
        if found and re.search(message.format(*map(re.escape, found.groups(""))), finding.message):
            return True
    return False
