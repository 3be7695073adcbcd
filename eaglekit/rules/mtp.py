"""Rules on an MTP head that hold whatever the engine."""

from eaglekit.files.checkpoint import read_weights, require_shards
from eaglekit.findings import Code, EaglekitError, Finding, listing
from eaglekit.spec.mtp import Head


def refuse_false_index(head: Head) -> None:
    """Only the headers of the head's own shards are read."""
    held = read_weights(head.source, require_shards(head.source, head.shards)).tensors
    if absent := [name for name in head.tensors if name not in held]:
        message = f"The index of {head.model.name} lists tensors that its shards lack: {listing(absent)}."
        raise EaglekitError(Code.BAD_FILE, message, "Remove them from the index; `convert` can then put them back.")


def check_head(head: Head) -> list[Finding]:
    findings = []
    if head.missing:
        declared = ", ".join(f"{key} = {count}" for key, count in head.declared.items())
        subject = f"The config declares an MTP head ({declared})" if declared else "The model's family has an MTP head"
        message = f"{subject}, but the files lack {listing(head.missing)}. Quantizers often drop it."
        findings.append(Finding(Code.MTP_HEAD_MISSING, message))
    elif head.is_undeclared:
        message = "The files hold an MTP head, but num_nextn_predict_layers does not declare it."
        fix = "Set that field, or let `convert --target-out` copy it from the unquantized model."
        findings.append(Finding(Code.CONFIG_CONTRADICTED, message, fix=fix))
    return findings
