"""What the example drafter earns on quantized copies of its target, and on SmolVLM with and without images.

usage: python -m benchmarks.targets
"""

import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

import eaglekit
from benchmarks.timing import EXAMPLE, TARGET
from tests.support.hub import download
from tests.support.quantize import quantize
from tests.support.zoo import write_prompts

MULTIMODAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DECODING, RUNTIME = eaglekit.Decoding(max_new_tokens=64), eaglekit.Runtime(cache=False)


def quantized(folder: Path) -> None:
    source = download(TARGET)
    for method in (None, "W8A8", "FP8_DYNAMIC", "W4A16", "gptq", "awq"):
        if method:
            quantize(source, folder / method, method, group=64)
        target, prompts = folder / method if method else source, eaglekit.Prompts(limit=48)
        acceptance = eaglekit.validate(target, EXAMPLE, prompts=prompts, decoding=DECODING, runtime=RUNTIME).acceptance
        print(f"{method or 'unquantized':<12} {acceptance.acceptance_length:.3f} {acceptance.interval}", flush=True)


def multimodal(folder: Path) -> None:
    records = []
    for colour, question in (
        ("red", "Describe this picture in detail."),
        ("blue", "What could this be a sign for? Explain."),
    ):
        picture = Image.new("RGB", (512, 128), "white")
        ImageDraw.Draw(picture).ellipse((200, 10, 310, 120), fill=colour)
        picture.save(folder / f"{colour}.png")
        records.append({"prompt": question, "image": f"{colour}.png"})
    records += ["Describe a picture of a harbour in detail.", "What could a blue circle be a sign for? Explain."]
    prompts = eaglekit.Prompts(file=write_prompts(folder / "prompts.jsonl", records))
    report = eaglekit.validate(
        MULTIMODAL, EXAMPLE, live=True, samples=True, prompts=prompts, decoding=DECODING, runtime=RUNTIME
    )
    print(
        report.acceptance.acceptance_length,
        report.acceptance.by_images,
        report.live,
        "".join(report.samples[0].pieces),
        sep="\n",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        quantized(Path(scratch))
        multimodal(Path(scratch))
