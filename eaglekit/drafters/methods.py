"""The kinds of drafter. A method's `config.py` needs no torch; `load.py` lists the models that compute them."""

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.dflash2.config import DFlash2
from eaglekit.drafters.dspark.config import DSpark
from eaglekit.drafters.eagle1.config import Eagle1
from eaglekit.drafters.eagle1.llama4 import Llama4Eagle
from eaglekit.drafters.eagle1.mistral import MistralEagle
from eaglekit.drafters.eagle3.config import Eagle3
from eaglekit.drafters.eagle3_mla.config import LatentEagle3
from eaglekit.drafters.spec.drafter import Method

# By name, from the most general to the most particular. A checkpoint holds the last one that fits it.
METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Eagle1, Llama4Eagle, MistralEagle, Eagle3, LatentEagle3, DFlash, DFlash2, DSpark)
}
