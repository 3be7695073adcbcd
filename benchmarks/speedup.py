"""The speed-up that `validate` estimates from the models' sizes, beside the one that `--live` measures.

usage: python -m benchmarks.speedup
"""

import eaglekit
from benchmarks.timing import EXAMPLE, TARGET

PROMPTS, RUNTIME = eaglekit.Prompts(limit=10), eaglekit.Runtime(batch_size=1)


def main() -> None:
    print("| k | Acceptance length | Estimated | Measured |\n|---|---|---|---|")
    for k in (1, 2, 3, 5):
        decoding = eaglekit.Decoding(k=k, max_new_tokens=64)
        estimated, measured = (
            eaglekit.validate(
                TARGET, EXAMPLE, live=live, prompts=PROMPTS, decoding=decoding, runtime=RUNTIME
            ).acceptance
            for live in (False, True)
        )
        print(
            f"| {k} | {estimated.acceptance_length:.3f} | {estimated.speedup:.2f} | {measured.speedup:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
