"""The configs of a target of 8B parameters and of its drafter, for estimates."""

from eaglekit.drafters.spec.cost import target_cost
from eaglekit.drafters.spec.target import describe_target
from eaglekit.io.fields import Fields

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
DRAFT_CONFIG = CONFIG | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
LARGE = target_cost(describe_target("large", Fields(CONFIG)))
