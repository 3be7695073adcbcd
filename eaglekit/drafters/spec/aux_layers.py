"""The auxiliary layers: those of the target whose hidden states a drafter was trained on.

Everywhere in eaglekit, layer id n means the input of layer n. So 0 is the embeddings, and N the output of the last of N
layers. Some configs count outputs instead, and their ids are lower by one.
"""

from dataclasses import dataclass

from eaglekit.drafters.spec.stored import Stored
from eaglekit.findings import Code, Finding
from eaglekit.io import limits

_INPUT_IDS_FIELD = "eagle_aux_hidden_state_layer_ids"
# Each field that can hold the ids, and what must be added to them.
_ID_FIELDS = {
    _INPUT_IDS_FIELD: 0,
    "target_layer_ids": 1,
    "aux_hidden_states_layer_ids": 1,
    "eagle_config.layer_ids": 0,
    "eagle_config.eagle_aux_hidden_state_layer_ids": 1,
}
_BLOCK_ID_FIELDS = {
    "aux_hidden_state_layer_ids": 0,
    "dflash_config.target_layer_ids": 1,
    "target_layer_ids": 1,
    _INPUT_IDS_FIELD: 0,
}
_USUAL_COUNT = 3


@dataclass(frozen=True, slots=True)
class FcInputs:
    """What fc takes: `count` states of `size` values each."""

    count: int
    size: int


def _count_inputs(stored: Stored, ids: list[int]) -> bool:
    """Though their field usually counts the outputs of layers, of which none has the target's depth as its id."""
    if stored.target and ids[-1] == stored.target.num_layers:
        return True
    return stored.conventions.may_repeat_input_ids and tuple(ids) == stored.config.integers(_INPUT_IDS_FIELD)


def _stated_aux_layers(stored: Stored, *, of_blocks: bool) -> dict[str, tuple[int, ...]]:
    """By field, the one that counts first."""
    shifts = _BLOCK_ID_FIELDS if of_blocks else _ID_FIELDS
    found = {}
    for path in reversed(shifts) if stored.conventions.nested_ids_first else shifts:
        section, key = stored.config.locate(path)
        if ids := sorted(section.integers(key)):
            shift = 0 if not of_blocks and _count_inputs(stored, ids) else shifts[path]
            found[path] = tuple(index + shift for index in ids)
    return found


def read_aux_layers(stored: Stored, *, of_blocks: bool = False) -> tuple[int, ...]:
    """Empty when the config states none."""
    found = _stated_aux_layers(stored, of_blocks=of_blocks)
    if not found:
        return ()
    path, aux_layers = next(iter(found.items()))
    stored.sources["taps"] = f"config field {path}"
    if len(set(found.values())) > 1:
        meanings = "; ".join(f"{name} means {list(ids)}" for name, ids in found.items())
        message = f"The config's auxiliary layers disagree: {meanings}. The first is used."
        fix = "Pass the layers that it was trained on with --taps; `eaglekit diagnose` can search for them."
        stored.findings.append(Finding(Code.CONFIG_CONTRADICTED, message, fix=fix, undecided=True))
        stored.doubts.add("taps")
    return aux_layers


def _seen_state_size(stored: Stored, inputs: int, count: int) -> int | None:
    """fc's columns show the size of a state only where no other count of states would explain them."""
    if stored.target:
        return stored.target.hidden_size if inputs == count * stored.target.hidden_size else None
    if inputs % stored.hidden_size and not inputs % count:
        return inputs // count
    return None


def spread_by_layer(count: int, num_layers: int) -> tuple[int, ...]:
    """DFlash's default: the outputs of layers 1 to N - 3, evenly."""
    if count == 1:
        return (num_layers // 2 + 1,)
    return tuple(round(1 + index * (num_layers - 4) / (count - 1)) + 1 for index in range(count))


def read_fc_inputs(stored: Stored, *, of_blocks: bool = False) -> FcInputs:
    aux_layers = next(iter(_stated_aux_layers(stored, of_blocks=of_blocks).values()), ())
    usual_count = stored.num_layers if of_blocks else _USUAL_COUNT
    count = len(aux_layers) or stored.config.size("num_aux_hidden_states", limits.LAYERS) or usual_count
    inputs = stored.axis("fc.weight", 1)
    seen = _seen_state_size(stored, inputs, count) if inputs else None
    size = stored.size("target_width", "target_hidden_size", seen=seen, default=stored.hidden_size)
    if inputs and not inputs % size and inputs // size <= limits.LAYERS:
        count = inputs // size
    return FcInputs(count, size)
