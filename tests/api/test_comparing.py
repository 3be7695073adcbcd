"""`validate` compares a run's checkpoints, several targets or several trees, paired by prompt."""

import json
import shutil

import pytest
import torch
import transformers

import eaglekit
from eaglekit import Code, Decoding, Prompts, Tree
from eaglekit.io.formats.training_run import drafters_in
from tests.support import targets
from tests.support.runs import training_run
from tests.support.zoo import NEW_TOKENS, codes, runtime


def names_under(run):
    return [(str(each.name).removeprefix(f"{run}/"), each.step) for each in drafters_in(run)]


@pytest.mark.parametrize(
    "expected",
    [
        [("checkpoint-90", 90), ("checkpoint-100", 100), ("checkpoint-1000", 1000), ("final", None)],
        [("epoch_0_step_500", 500), ("epoch_1_step_20", 20), ("epoch_10_step_5", 5)],
        [("state_2", None), ("state_10", None)],
        [("job/iter_0000009/hf", 9), ("job/iter_0000010/hf", 10)],
    ],
    ids=["transformers", "specforge", "original", "nested"],
)
def test_checkpoints_are_ordered_as_they_were_saved(pair, tmp_path, expected):
    for name, _ in reversed(expected):
        shutil.copytree(pair.draft, tmp_path / name)
    assert names_under(tmp_path) == expected


def test_links_and_other_files_of_a_run_are_no_checkpoints(pair, tmp_path):
    run = training_run(tmp_path / "run", pair)
    (run / "loop").symlink_to(tmp_path)
    (run / "hidden_states").mkdir()
    shutil.copy(pair.draft / "model.safetensors", run / "hidden_states" / "hs_0.safetensors")
    assert names_under(run) == [("0", 100), ("1", 200), ("2", 300), ("10", 1100)]


def test_each_checkpoint_is_held_against_the_best(zoo, run):
    trace = zoo.trace(many=True)
    report = eaglekit.validate(None, run, trace=trace)
    assert [child.step for child in report.reports] == [100, 200, 300, 1100]
    untrained, early, *late = [child.standing for child in report.reports]
    assert sorted(each.outcome for each in late) == ["reference", "tied"]
    assert (untrained.outcome, early.outcome) == ("worse", "worse")
    assert len(report.comparison.tied) == 1

    best = eaglekit.validate(None, report.comparison.reference, trace=trace).acceptance
    alone = eaglekit.validate(None, run / "1", trace=trace).acceptance
    assert report.acceptance == best
    assert early.change == pytest.approx(alone.acceptance_length / best.acceptance_length - 1)
    assert early.interval[0] < early.change < early.interval[1] < 0


def test_a_run_is_gated_on_its_best_checkpoint(cli, zoo, run):
    measuring = ("validate", run, "--trace", zoo.trace(), "--format", "json")
    passing = cli(*measuring)
    assert (passing.code, passing.json["reports"][0]["passed"]) == (0, False)
    assert cli(*measuring, "--min-acceptance-length", 3.9).code == 1


def test_a_half_written_checkpoint_hides_no_other(zoo, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", symlinks=True)
    weights = copy / "10" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    report = eaglekit.validate(None, copy, trace=zoo.trace())
    assert (report.passed, report.comparison.reference) == (True, str(copy / "2"))
    assert Code.BAD_FILE in codes(report, "warning")
    measuring = {"prompts": Prompts(file=zoo.prompts), "decoding": Decoding(max_new_tokens=4), "runtime": runtime()}
    recorded = eaglekit.record(zoo.target("llama")[1], tmp_path / "trace", drafts=[copy], **measuring)
    assert (recorded.passed, codes(recorded, "warning")) == (True, {Code.BAD_FILE})


def on_targets(zoo, pair, *names):
    decoding = Decoding(max_new_tokens=NEW_TOKENS)
    prompts = Prompts(file=zoo.many, limit=24)
    return eaglekit.validate(names, pair.draft, prompts=prompts, decoding=decoding, runtime=runtime())


def saved_again(target, folder):
    shutil.copytree(target, folder)
    transformers.AutoTokenizer.from_pretrained(target).save_pretrained(folder)
    assert (folder / "tokenizer_config.json").read_bytes() != (target / "tokenizer_config.json").read_bytes()
    return folder


def test_one_drafter_on_several_targets(zoo, pair, tmp_path):
    same, tuned = (saved_again(pair.target, tmp_path / name) for name in ("same", "tuned"))
    model = transformers.AutoModelForCausalLM.from_pretrained(pair.target)
    model.lm_head.weight.data += 0.3 * torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(tuned)

    report = on_targets(zoo, pair, pair.target, same, tuned)
    base, unchanged, changed = report.reports
    assert (unchanged.standing.outcome, unchanged.standing.change) == ("tied", 0)
    assert (changed.standing.outcome, changed.standing.prompts) == ("worse", 24)
    ratio = changed.acceptance.acceptance_length / base.acceptance.acceptance_length
    assert changed.standing.change == pytest.approx(ratio - 1)
    assert Code.OTHER_TOKENIZER not in codes(report, "warning")


def test_a_target_with_another_template_is_named(zoo, pair, tmp_path):
    other = shutil.copytree(pair.target, tmp_path / "other")
    targets.save_tokenizer(other, targets.TEMPLATE.replace("a:", "b:"))
    assert Code.OTHER_TOKENIZER in codes(on_targets(zoo, pair, pair.target, other), "warning")


def test_a_tokenizer_that_was_saved_again_keeps_its_trace_and_baseline(cli, zoo, pair, tmp_path):
    again, baseline = saved_again(pair.target, tmp_path / "again"), tmp_path / "baseline.json"
    assert cli("validate", pair.draft, "--trace", zoo.trace(), "--target", again, "--report", baseline).code == 0
    recording = ("validate", pair.draft, "--target", again, "--prompts", zoo.prompts, "--max-new-tokens", NEW_TOKENS)
    assert cli(*recording, "--baseline", baseline, "--no-cache").code == 0

    tokenizer = json.loads((again / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    (again / "tokenizer.json").write_text(json.dumps(tokenizer))
    for refused in (
        cli(*recording, "--baseline", baseline, "--no-cache"),
        cli("validate", pair.draft, "--trace", zoo.trace(), "--target", again),
    ):
        assert (refused.code, "tokenizer" in refused.text) == (2, True)


def test_traces_of_other_prompts_are_not_paired(zoo, pair):
    with pytest.raises(eaglekit.EaglekitError, match="differ in the prompts"):
        eaglekit.validate(None, pair.draft, trace=[zoo.trace(), zoo.trace(many=True)])


def test_trees_are_ranked_by_their_speed_up(zoo, pair):
    shapes = [Tree(5, 4, 12), Tree(1, 4, 5), Tree(3, 1, 4)]

    def compared(cost):
        return eaglekit.validate(None, pair.draft, trace=zoo.trace(), trees=shapes, decoding=Decoding(draft_cost=cost))

    free, dear = compared(0.0), compared(0.5)
    assert (free.comparison.reference, dear.comparison.reference) == ("5,4,12", "1,4,5")
    lengths = {child.name: child.acceptance.acceptance_length for child in free.reports}
    for name, decoding in {"3,1,4": Decoding(k=3), "5,4,12": Decoding(tree=shapes[0])}.items():
        alone = eaglekit.validate(None, pair.draft, trace=zoo.trace(), decoding=decoding)
        assert lengths[name] == alone.acceptance.acceptance_length


def test_one_thing_is_compared_at_a_time(cli, pair, run):
    result = cli("validate", run, "--target", pair.target, "--tree", "2,2,4", "--tree", "3,1,4")
    assert (result.code, "one thing at a time" in result.err) == (2, True)
