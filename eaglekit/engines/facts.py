"""What `python -m tools.engine_facts` takes from a release's source. Each fact is a set of names."""

from enum import StrEnum


class Fact(StrEnum):
    # One set for each of the engine's modules, as in `drafters.llama_eagle3`.
    DRAFTERS = "drafters"  # the architectures that it registers as drafters
    FIELDS = "fields"  # the config fields that it reads

    # Targets, by the architectures that they are registered under.
    TARGETS = "targets"  # every one; of any other, nothing is known
    WRAPPERS = "wrappers"  # those whose language model is chosen by its own config
    TAPPABLE = "tappable"
    TAPPABLE_FOR_BLOCKS = "tappable-for-blocks"  # where block drafters take their features by other means
    TAPPED_AT_LAST_BOUNDARY = "tapped-at-last-boundary"
    LENDING = "lending"  # a drafter can be given their embedding and head
    HEADLESS = "headless"  # they have no module `lm_head`, which is where vLLM looks for the head to lend
    PIPELINED = "pipelined"
    TAPPED_ACROSS_STAGES = "tapped-across-stages"  # of a pipeline
    EMBEDDING_ON_LAST_STAGE = "embedding-on-last-stage"  # kept there for the drafter
    UNSHIFTED_AT_DEPTH = "unshifted-at-depth"  # tap ids are taken as boundaries if the last is the target's depth
    SHIFTED_ONLY_FROM_ONE = "shifted-only-from-one"  # or unless the first is 1
    NEWER_RUNNER = "newer-runner"  # chosen for them by name
    OWN_IMAGE_TOKEN = "own-image-token"  # the older runner knows what they call their image token

    TAPPABLE_MODEL_TYPES = "tappable-model-types"  # if there are any, a target's type must contain one
    MODEL_TYPES = "model-types"  # configs that it reads beside those of transformers
    TAP_FIELDS = "tap-fields"
    OLDER_TAP_FIELDS = "older-tap-fields"  # of the older runner
    SPECULATORS_FIELDS = "speculators-fields"  # what it takes from the top level of that layout
    YARN_FIELDS = "yarn-fields"
