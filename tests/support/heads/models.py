"""The tiny models, by name."""

from dataclasses import dataclass, field

from tests.support.heads import configs, names
from tests.support.heads.maths import Maths


@dataclass(frozen=True)
class Model:
    config: dict
    names: dict = field(default_factory=dict)  # of the head's parts
    renames: dict = field(default_factory=dict)
    like: int = -1  # the target's layer that is of the head's kind
    changes: dict = field(default_factory=dict)  # to the config, where none is
    modules: int = 1
    maths: Maths = field(default_factory=Maths)  # that it was trained with
    norms_add: int = 0  # to their weights
    seed: str = ""  # another, where the first gives answers that loop
    assistant: dict | None = None  # the config of a head that is a checkpoint of its own


MODELS = {
    "qwen3_5": Model(configs.QWEN3_5, names.QWEN, norms_add=1),
    "qwen3_5_moe": Model(configs.QWEN3_5_MOE, names.QWEN, norms_add=1),
    "qwen3_next": Model(configs.QWEN3_NEXT, names.QWEN, norms_add=1),
    "deepseek": Model(configs.DEEPSEEK, names.DEEPSEEK),
    "deepseek_v32": Model(configs.DEEPSEEK_V32, names.DEEPSEEK),
    "deepseek_v4": Model(
        configs.DEEPSEEK_V4,
        names.DEEPSEEK_V4,
        names.DEEPSEEK_V4_RENAMES,
        maths=Maths(normed_input=False, normed_feedback=False),
    ),
    "glm": Model(configs.GLM, names.DEEPSEEK),
    "glm_three": Model(configs.GLM_THREE, names.DEEPSEEK, modules=3, maths=Maths(per_step=True)),
    "glm_lite": Model(configs.GLM_LITE, names.DEEPSEEK),
    "glm_moe_dsa": Model(configs.GLM_MOE_DSA, names.DEEPSEEK, changes={"indexer_types": ["full"] * configs.DEPTH}),
    "mimo": Model(configs.MIMO, names.MIMO, maths=Maths(normed_input=False, state_first=True, zero_first=True)),
    "mimo_v2": Model(
        configs.MIMO_V2,
        names.MIMO_V2,
        names.MIMO_V2_RENAMES,
        changes={"mlp_layer_types": ["dense"] * configs.DEPTH},
        modules=3,
        maths=Maths(per_step=True, rereads_target=True),
    ),
    "ernie": Model(configs.ERNIE, names.ERNIE, names.ERNIE_RENAMES, like=0, maths=Maths(last_norm=False)),
    "exaone": Model(configs.EXAONE, names.QWEN, names.EXAONE_RENAMES, like=0),
    "exaone_full": Model(configs.EXAONE_FULL, names.QWEN, names.EXAONE_RENAMES, like=0),
    "exaone4_5": Model(configs.EXAONE4_5, names.QWEN, like=0),
    "hy3": Model(configs.HY3, names.HY3, names.HY3_RENAMES),
    "step": Model(
        configs.STEP,
        names.STEP,
        names.STEP_RENAMES,
        changes={"mlp_layer_types": ["dense"] * configs.DEPTH},
        modules=3,
        maths=Maths(normed_input=False, normed_feedback=False, per_step=True, own_output=True),
        norms_add=1,
        seed="l",
    ),
    "nemotron_h": Model(configs.NEMOTRON_H, names.NEMOTRON, names.NEMOTRON_RENAMES, like=0, seed="k"),
    "minimax_m3": Model(
        configs.MINIMAX_M3,
        names.MINIMAX,
        names.MINIMAX_RENAMES,
        maths=Maths(zero_first=True, normed_feedback=False),
        norms_add=1,
    ),
    "gemma4": Model(configs.GEMMA4, seed="b", assistant=configs.GEMMA4_ASSISTANT),
    "gemma4_ordered": Model(configs.GEMMA4_ORDERED, seed="d", assistant=configs.GEMMA4_ORDERED_ASSISTANT),
}
