"""The kinds of drafter, one file each. Nothing here needs torch: `models/` holds what each computes."""

from eaglekit.methods.dflash import DFlash
from eaglekit.methods.dflash2 import DFlash2
from eaglekit.methods.dspark import DSpark
from eaglekit.methods.eagle1 import Eagle1
from eaglekit.methods.eagle3 import Eagle3
from eaglekit.methods.eagle3_mla import LatentEagle3
from eaglekit.methods.llama4 import Llama4Eagle
from eaglekit.methods.mistral import MistralEagle
from eaglekit.spec.method import Method

# By name, from the most general to the most particular. A checkpoint holds the last one that fits it.
METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Eagle1, Llama4Eagle, MistralEagle, Eagle3, LatentEagle3, DFlash, DFlash2, DSpark)
}
