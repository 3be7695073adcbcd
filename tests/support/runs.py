"""A training run's folder, as speculators lays it out."""

import json

from tests.support.drafters import random_drafter, save


def training_run(folder, pair):
    """Four epochs: untrained, half way there, and two that are as good as each other."""
    untrained = random_drafter()[1]
    for epoch, progress in {0: 0.0, 1: 0.5, 2: 0.99, 10: 1.0}.items():
        weights = {
            name: untrained[name].lerp(weight, progress) if weight.is_floating_point() else weight
            for name, weight in pair.weights.items()
        }
        saved = save(folder / str(epoch), pair.config, weights)
        (saved / "training_state.json").write_text(json.dumps({"epoch": epoch, "global_step": 100 * (epoch + 1)}))
        (folder / f"epoch{epoch}_end").symlink_to(str(epoch))
    (folder / "checkpoint_best").symlink_to("2")
    return folder
