"""Rules on an MTP head that hold whatever the engine."""

from eaglekit.engines.quantization import LISTING_METHODS
from eaglekit.files.checkpoint import read_weights, require_shards
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.spec.mtp import OTHER_FAMILY, Head


def refuse_false_index(head: Head) -> None:
    """Only the headers of the head's own shards are read."""
    held = read_weights(head.source, require_shards(head.source, head.shards)).tensors
    if absent := [name for name in head.tensors if name not in held]:
        message = f"The index of {head.model.name} lists tensors that its shards lack: {listing(absent)}."
        raise EaglekitError(Code.BAD_FILE, message, "Remove them from the index; `convert` can then put them back.")


def check_head(head: Head) -> list[Finding]:
    model, findings = head.model, []
    if head.missing:
        declared = ", ".join(f"{key} = {count}" for key, count in head.declared.items())
        subject = f"The config declares an MTP head ({declared})" if declared else "The model's family has an MTP head"
        message = f"{subject}, but the files lack {listing(head.missing)}. Quantizers often drop it."
        findings.append(Finding(Code.MTP_HEAD_MISSING, message))
    elif head.is_undeclared:
        message = "The files hold an MTP head, but num_nextn_predict_layers does not declare it."
        fix = "Set that field, or let `convert --target-out` copy it from the unquantized model."
        findings.append(Finding(Code.CONFIG_CONTRADICTED, message, fix=fix))
    if model.quantization and model.quantization.method not in LISTING_METHODS:
        message = f"Which modules {model.quantization.method} leaves plain is not known, so that is not checked."
        findings.append(Finding(Code.VALUE_ASSUMED, message, "warning", fix="Try it on the engine itself."))
    elif model.quantization and head.family == OTHER_FAMILY:
        message = f"Engines are assumed to match the ignore list against the stored names of a {model.model_type} head."
        findings.append(Finding(Code.VALUE_ASSUMED, message, "warning", fix="Try it on the engine itself."))
    return findings
