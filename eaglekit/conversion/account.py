"""Say what became of the architecture's name and of every stored tensor."""

from eaglekit.conversion.builder import PlanBuilder
from eaglekit.conversion.spelling import Spelled
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.findings import listing
from eaglekit.layouts.read import Trained
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.weights import TOKEN_MAP


def _is_kept(name: str, trained: Trained, converted: Drafter) -> bool:
    if name == TOKEN_MAP and not trained.findings:
        return True  # it is always made anew, with the same values
    return converted.weights[name] is trained.drafter.weights.get(name)


def tensor_fates(trained: Trained, converted: Drafter, spelled: Spelled) -> dict[str, str]:
    fates = {stored: f"dropped: {why}" for stored, why in trained.dropped.items()}
    for name, stored in trained.stored_names.items():
        if name not in converted.weights:
            fates.setdefault(stored, "dropped: see the changes")
            continue
        fates[stored] = "kept" if _is_kept(name, trained, converted) else "rewritten"
        if spelled.names[name] != [stored]:
            fates[stored] += f" as {' and '.join(spelled.names[name])}"
    for name in converted.weights.keys() - trained.stored_names.keys():
        fates[spelled.names[name][0]] = "added"
    return dict(sorted(fates.items()))


def describe_names(plan: PlanBuilder, trained: Trained, output: Checkpoint) -> None:
    before = listing(trained.checkpoint.config.texts("architectures"))
    after = listing(output.config.texts("architectures")) or f"GGUF {plan.drafter.method.kind}"
    renamed = trained.checkpoint.tensors.keys() - output.tensors.keys() - trained.dropped.keys()

    changes = []
    if before != after:
        changes.append(f"architecture {before or 'none'} -> {after}")
    if renamed:
        changes.append(f"{len(renamed)} tensor names changed")
    if changes:
        plan.did("names", "; ".join(changes), "the reader's spelling")
    else:
        plan.skipped("names", "the architecture and tensors have the reader's names")
