"""A list of target ids from a file names the rows of a reduced head, or chooses rows of a whole one."""

import json

import numpy as np
import pytest
import torch

import eaglekit
from eaglekit import Conversion, Overrides
from tests.support.drafters import random_drafter, save
from tests.support.layouts import without
from tests.support.zoo import assert_close

WRITERS = {
    "list.pt": lambda path, ids: torch.save(ids, path),
    "tensor.pt": lambda path, ids: torch.save(torch.tensor(ids), path),
    "ids.npy": lambda path, ids: np.save(path, np.array(ids, np.int32)),
    "ids.json": lambda path, ids: path.write_text(json.dumps(ids)),
    "ids.txt": lambda path, ids: path.write_text("\r\n".join(map(str, ids))),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_list_replaces_a_lost_map(zoo, target, tmp_path, name):
    config, weights = random_drafter()
    WRITERS[name](tmp_path / name, weights["t2d"].nonzero()[:, 0].tolist())
    draft = save(tmp_path / "a", config, without(weights, "d2t", "t2d"))
    assert eaglekit.convert(draft, tmp_path / "b", target, overrides=Overrides(token_map=tmp_path / name)).passed
    assert_close(zoo.logits(tmp_path / "b", "vllm"), zoo.oracle_logits(config, weights))


@pytest.mark.parametrize(
    ("variant", "engine"), [("eagle1", "sglang"), ("shared-head", "vllm"), ("full-vocabulary", "sglang")]
)
def test_a_list_narrows_a_whole_head(zoo, target, tmp_path, variant, engine):
    config, weights = random_drafter(variant)
    ids = [40, 3, 17, 9, 63]
    torch.save(ids, tmp_path / "ids.pt")
    options = {"options": Conversion(engines=(engine,)), "overrides": Overrides(token_map=tmp_path / "ids.pt")}
    assert eaglekit.convert(save(tmp_path / "a", config, weights), tmp_path / "b", target, **options).passed
    is_listed = torch.isin(torch.arange(64), torch.tensor(ids))
    assert_close(zoo.logits(tmp_path / "b", engine), zoo.oracle_logits(config, weights) * is_listed)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "does not hold a list"),
        ("1 two 3", "does not hold a list"),
        ("1 2 2", "repeat, or lie outside"),
        ("1 2 64", "repeat, or lie outside"),
        ("1 2 3", "lists 3 ids, but the drafter's head has 56 rows"),
        (None, "t2d or a file, not"),
    ],
)
def test_a_bad_list(cli, pair, tmp_path, text, said):
    if text is not None:
        (tmp_path / "ids.txt").write_text(text)
    result = cli("inspect", pair.draft, "--set", f"token_map={tmp_path}/ids.txt")
    assert (result.code, said in result.err) == (2, True), result.text
