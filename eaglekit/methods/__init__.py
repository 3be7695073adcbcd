"""The kinds of drafter, one file each. Nothing here needs torch: `models/` holds what each computes."""

from eaglekit.methods.eagle1 import Eagle1
from eaglekit.methods.eagle3 import Eagle3
from eaglekit.methods.llama4 import Llama4Eagle
from eaglekit.spec.method import Method

# By name, from the most general to the most particular. A checkpoint holds the last one that fits it.
METHODS: dict[str, type[Method]] = {method.name: method for method in (Eagle1, Llama4Eagle, Eagle3)}
