"""`record --dry-run`. It reads the target's config, tokenizer and headers, asks no server, and writes nothing."""

from dataclasses import replace
from pathlib import Path

from eaglekit.drafters.spec.target import Target
from eaglekit.engines.deployment import Deployment
from eaglekit.findings import EaglekitError, Finding
from eaglekit.nn import memory
from eaglekit.options import Options
from eaglekit.progress import silent
from eaglekit.recording.disk import interrupted_bytes
from eaglekit.recording.forecast import Forecast
from eaglekit.recording.local import LocalTarget
from eaglekit.recording.sizing import served_sizer
from eaglekit.recording.workers import Workers
from eaglekit.target.session import require_answers


def without_downloads(target: Target) -> Target:
    """A pickle has no header to read, so one on the Hub is left out, and the sizes come from the config."""
    source, pickles = target.source, [file for file in target.weight_files() if not file.endswith(".safetensors")]
    return replace(target, tensors=dict) if source and not all(map(source.on_disk, pickles)) else target


def forecast_recording(
    deployment: Deployment, options: Options, path: Path, layer_ids: set[int], *, has_head: bool, is_served: bool
) -> tuple[Forecast, list[Finding]]:
    """With the errors at which the recording would be refused. All prompts count, even if it might stop sooner."""
    source = LocalTarget(deployment, options, silent)
    layer_count = len(layer_ids | ({0} if has_head and source.has_images else set()))
    if is_served:  # vLLM serves a float32 checkpoint in half precision
        dtype = "bfloat16" if options.runtime.dtype == "auto" else options.runtime.dtype
        sizer = served_sizer(source.target, options, dtype, lambda: source.files.encoder, source.budget)
    else:
        sizer = source.sizer
    lengths = sizer.lengths(source.prompts.first(source.prompt_count))
    require_answers(len(lengths))
    disk = sizer.disk(
        lengths,
        (),
        layer_count=layer_count,
        path=path,
        place="file",
        workers=Workers(),
        reclaimed_bytes=interrupted_bytes(path),
    )
    least, ample = sizer.memory(lengths, layer_count)
    forecast = sizer.forecast(lengths, disk, least, ample)
    try:
        disk.require()
        memory.require_memory(sizer.placement, least)
    except EaglekitError as error:
        return forecast, [error.finding]
    return forecast, []
