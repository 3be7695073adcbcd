"""The configs of a target of 8B parameters and of its drafter, for estimates."""

import json

from eaglekit.drafters.spec.cost import target_cost
from eaglekit.drafters.spec.target import describe_target
from eaglekit.io.fields import Fields
from tests.support.paths import ROOT

CONFIG = json.loads((ROOT / "examples/8b/target/config.json").read_text())
DRAFT_CONFIG = json.loads((ROOT / "examples/8b/drafter/config.json").read_text())
LARGE = target_cost(describe_target("large", Fields(CONFIG)))
