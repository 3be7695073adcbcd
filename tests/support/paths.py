"""Where the things that tests use are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "smollm2-eagle3"
RELEASE = ROOT / "tests" / "released" / "0.1.0"  # the first, whose files have no checksums
RELEASES = (RELEASE, RELEASE.with_name("0.1.0-26c7e1f"))
SHARED = ROOT.parent / "shared"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
