"""What overrides of the model's config do to its head, whose own config an engine reads from the same file."""

from collections.abc import Iterator, Mapping
from typing import Any

from eaglekit.drafters.spec.target import describe_target, overridden
from eaglekit.engines.mtp.modules import ServedHead
from eaglekit.engines.reading import Attempt
from eaglekit.engines.releases.release import Fault
from eaglekit.findings import Code, listing
from eaglekit.io.fields import Fields
from eaglekit.io.text import read_object

_POSITIONS = ("rope_parameters", "rope_scaling", "rope_theta", "max_position_embeddings")
_FORWARDED = {"rope_parameters", "rope_theta"}
_OLDER_RUNNER = (Fault.OLDER_RUNNER_UNLESS_LISTED, Fault.OLDER_RUNNER_FOR_EXPERTS)
_WRITE_THEM = "Write them into the model's config.json, which the head's config is read from too."


def _changed_keys(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Iterator[str]:
    for key, value in overrides.items():
        if key == "text_config" and isinstance(value, dict) and isinstance(config.get(key), dict):
            yield from _changed_keys(config[key], value)
        elif overridden(config, {key: value}) != config:
            yield key


def check_overrides(attempt: Attempt, served: ServedHead, overrides: Mapping[str, Any]) -> None:
    name, stated = served.head.model.name, read_object(served.head.source.fetch("config.json"))
    changed = set(_changed_keys(stated, overrides))
    if others := sorted(changed.difference(_POSITIONS)):
        attempt.is_not_covered(f"is not covered by eaglekit with an MTP head under {listing(others)}.", _WRITE_THEM)
        return
    is_forwarded = served.has(Fault.MTP_FORWARDS_ROPE) and changed <= _FORWARDED
    if not changed or is_forwarded or served.has(Fault.OVERRIDES_REACH_DRAFTER):
        return
    own, longest = (
        describe_target(name, Fields(each)).context_length for each in (stated, overridden(stated, overrides))
    )
    if not served.facts[0].follows_overrides:
        predicate = f"builds the head without the override of {listing(sorted(changed))}. eaglekit does not model that."
        attempt.is_not_covered(predicate, _WRITE_THEM)
    elif own and longest and own < longest and (served.release.runner == "cpu" or any(map(served.has, _OLDER_RUNNER))):
        predicate = (
            "does not give the override to the head's config, so its older model runner stops drafting for a batch "
            f"once a sequence nears {own} tokens."
        )
        attempt.warn(Code.CONTEXT, predicate, expected=str(longest), found=str(own), fix=_WRITE_THEM)
