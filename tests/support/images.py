"""Pictures, and a stand-in for the processors that take them."""

import numpy as np
import torch
from PIL import Image

from tests.support.targets import IMAGE


class TinyProcessor:
    """The real processors of these two families need torchvision. This gives their models the same inputs."""

    def __init__(self, family, tokenizer):
        self.family, self.tokenizer = family, tokenizer

    def __call__(self, text, images, **_):
        pixels = torch.from_numpy(np.array(images[0][0].resize((16, 16)))).permute(2, 0, 1)[None] / 16.0 - 8
        marker = "<image>" * 4 if self.family == "llama4-vision" else "<start>" + "<image>" * 8 + "<end>"
        tokens = torch.tensor([self.tokenizer.encode(text[0].replace("<image>", marker), add_special_tokens=False)])
        if self.family == "llama4-vision":
            return {"input_ids": tokens, "pixel_values": pixels}
        grid = torch.tensor([[1, 4, 8]])
        return {
            "input_ids": tokens,
            "pixel_values": pixels.reshape(32, 24),
            "image_grid_thw": grid,
            "mm_token_type_ids": (tokens == IMAGE).int(),
        }


def picture(path, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (16, 16, 3), np.uint8)).save(path)
    return path.name
