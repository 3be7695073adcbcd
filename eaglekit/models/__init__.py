"""What each method computes, as `nn.Module`s under its checkpoints' own names."""

from eaglekit.models.dflash import DFlashModel
from eaglekit.models.dflash2 import DFlash2Model
from eaglekit.models.dspark import DSparkModel
from eaglekit.models.eagle1 import Eagle1Model
from eaglekit.models.eagle3 import Eagle3Model
from eaglekit.models.eagle3_mla import LatentEagle3Model
from eaglekit.models.proposer import Proposer

# By the method's name.
MODELS: dict[str, type[Proposer]] = {
    "eagle": Eagle1Model,
    "llama4-eagle": Eagle1Model,
    "mistral-eagle": Eagle1Model,
    "eagle3": Eagle3Model,
    "mla-eagle3": LatentEagle3Model,
    "dflash": DFlashModel,
    "dflash2": DFlash2Model,
    "dspark": DSparkModel,
}
