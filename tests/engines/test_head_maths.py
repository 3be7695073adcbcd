"""How each release runs an MTP head, what it refuses, and the commands that serve one."""

import json
import shlex
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import pytest

from eaglekit import Code
from eaglekit.drafters.mtp.families import FAMILIES
from eaglekit.drafters.mtp.head import Head, open_head
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.drafters.spec.target import open_target
from eaglekit.engines.catalogue import RELEASES, select_releases
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.engines.model_refs import Launch, ModelRef
from eaglekit.engines.mtp.launch import assistant_command, head_command
from eaglekit.engines.mtp.maths import check_maths, has_assistant, has_class, nearest_maths, served_maths
from eaglekit.engines.mtp.rows import ASSISTANT_FAMILY, CONDITIONS, fitting_rows, rows_of
from eaglekit.engines.reading import Attempt, Verdict
from eaglekit.options import Decoding, Options, Serving, Tree
from eaglekit.report.next_steps import options_for
from tests.support.heads import save_model

ENGINES = ("vllm", "sglang")
COUNTED = json.loads((Path(__file__).parents[1] / "references" / "heads.json").read_text())
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "vocab_size": 64, "num_hidden_layers": 45}
SHARING = {"index_share_for_mtp_iteration": True}
SLIDING = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 15, "sliding_window": 8}
OWN_EMBEDDING = ["model.layers.45.embed_tokens.weight"]
LAUNCH = Launch(ModelRef("org/model"), ModelRef("org/assistant"))


@pytest.fixture
def head_of(tmp_path):
    def build(model_type, modules=1, tensors=(), **fields):
        count = {"qwen3_5": "mtp_num_hidden_layers", "minimax_m3_vl": "num_mtp_modules"}.get(model_type)
        config = SIZES | {"model_type": model_type, count or "num_nextn_predict_layers": modules}
        config |= {} if model_type == "mimo" else {"num_experts": 4}
        (tmp_path / "config.json").write_text(json.dumps(config | fields))
        model = open_target(tmp_path)
        return Head(model, model.source, dict.fromkeys(tensors, "model.safetensors"))

    return build


def release(name):
    return select_releases([name]).releases[0]


def checked(name, head, k):
    attempt = Attempt(release(name))
    check_maths(attempt, head, k)
    return attempt


def changes(before, after):
    return {flag: is_on for flag, is_on in asdict(after).items() if is_on != getattr(before, flag)}


def deployment_of(head, serving=None, **decoding):
    options = Options(decoding=Decoding(**decoding), serving=serving or Serving())
    return resolve_deployment(options, head.model, is_measured=bool(decoding.get("temperature")))


def speculation_in(command):
    words = shlex.split(command)
    return json.loads(words[words.index("--speculative-config") + 1])


@pytest.mark.parametrize("engine", ENGINES)
def test_rows_name_only_what_exists(engine):
    families = {"*", ASSISTANT_FAMILY, *(family.name for family in FAMILIES)}
    versions = {(), None, *(each.version for each in RELEASES if each.engine == engine)}
    for row in (*rows_of(engine, "class"), *rows_of(engine, "rule")):
        assert {*row.families, *row.spares} <= families
        assert {row.since, row.until} <= versions
        assert set(row.when) <= CONDITIONS.keys()
        assert changes(Maths(), Maths(**row.maths)).keys() <= row.maths.keys()


@pytest.mark.parametrize("name", [name for name in COUNTED if not name.startswith((ASSISTANT_FAMILY, "smollm2"))])
def test_the_data_gives_the_flags_that_matched_a_real_engine(tmp_path, name):
    case = COUNTED[name]
    head = open_head(save_model(case["model"], tmp_path))
    if name.startswith("step sglang"):  # it ran with a config that describes layer 45 as the head's
        head = replace(head, model=replace(head.model, num_layers=45))
    ours = nearest_maths(release(case["engine"]), head, case["k"])
    if "fresh" in case:  # the engine's caches go stale, which no flag expresses
        assert checked(case["engine"], head, case["k"]).verdict is Verdict.UNKNOWN
    else:
        assert [flag for flag in case["felt"] if getattr(ours, flag) != case["maths"][flag]] == []


def test_a_head_has_one_class_and_never_loses_it(head_of):
    for model_type in (each for family in FAMILIES for each in family.model_types):
        head = head_of(model_type)
        for engine in ENGINES:
            counts = [len(fitting_rows(each, head, "class")) for each in RELEASES if each.engine == engine]
            assert counts == sorted(counts), (engine, model_type)
            assert counts[-1] <= 1, (engine, model_type)


def test_every_rule_fits_some_head_that_its_release_has_a_class_for(head_of):
    variants = [
        {},
        SHARING | SLIDING | {"tensors": OWN_EMBEDDING},
        {"num_hidden_layers": 2, "use_ordered_embeddings": True},
    ]
    heads = [
        head_of(model_type, modules, **fields)
        for family, modules, fields in product(FAMILIES, (1, 2), variants)
        for model_type in family.model_types[:2]
    ]
    fitted = {
        id(row)
        for each, head in product(RELEASES, heads)
        if has_class(each, head)
        for row in fitting_rows(each, head, "rule", 3)
    }
    assert [row for engine in ENGINES for row in rows_of(engine, "rule") if id(row) not in fitted] == []


@pytest.mark.parametrize(
    ("model_type", "before", "first"),
    [
        ("qwen3_5", "vllm@0.16", "vllm@0.17"),
        ("qwen3_5_text", "vllm@0.27", "vllm@0.28"),
        ("glm_moe_dsa", "sglang@0.5.8", "sglang@0.5.9"),
        ("minimax_m3_vl", "sglang", "vllm"),
        ("deepseek_v3", "trtllm", "vllm@0.11"),
    ],
)
def test_without_a_class_nothing_is_served_or_said(head_of, model_type, before, first):
    head = head_of(model_type, 2)
    assert has_class(release(first), head)
    assert not has_class(release(before), head)
    assert served_maths(release(before), head, 3) is None
    assert checked(before, head, 3).findings == []


def test_an_unknown_family_has_no_class(head_of):
    assert not has_class(release("vllm"), head_of("llama"))


def test_the_assistant_is_served_from_some_release_on():
    names = ("vllm@0.20", "vllm@0.21", "sglang@0.5.11", "sglang@0.5.12", "llamacpp")
    assert [has_assistant(release(name), "gemma4_assistant") for name in names] == [False, True, False, True, False]
    assert not any(has_assistant(release(name), "gemma4_unified_assistant") for name in ("vllm@0.22", "sglang@0.5.12"))


@pytest.mark.parametrize(
    ("model_type", "fields", "one", "other", "changed"),
    [
        ("mimo", {}, "vllm", "sglang", {"normed_input": True}),
        ("deepseek_v3", {}, "vllm", "sglang", {"zero_first": False}),
        ("deepseek_v3", {}, "vllm@0.15", "vllm@0.16", {"own_output": False}),
        ("deepseek_v3", {}, "vllm@0.23", "vllm@0.24", {"normed_feedback": True}),
        ("glm4_moe", {}, "vllm@0.33", "vllm@0.34", {"normed_feedback": True}),
        ("ernie4_5_moe", {}, "vllm@0.34", "vllm@0.35", {"rotates_halves": False}),
        ("exaone_moe", SLIDING, "vllm", "sglang", {"attends_as_first_layer": True}),
        ("step3p5", {}, "vllm@0.22", "vllm@0.23", {"own_output": True}),
        ("step3p5", {}, "vllm@0.28", "vllm@0.29", {"own_output": False}),
        ("step3p5", {}, "vllm@0.31+cpu", "vllm@0.32+gpu", {}),
        ("glm_moe_dsa", SHARING, "sglang@0.5.13", "sglang@0.5.15", {"shares_indices": True}),
        ("glm_moe_dsa", {}, "sglang@0.5.13", "sglang@0.5.15", {}),
    ],
)
def test_releases_run_the_same_head_differently(head_of, model_type, fields, one, other, changed):
    head = head_of(model_type, **fields)
    assert changes(served_maths(release(one), head, 3), served_maths(release(other), head, 3)) == changed
    assert checked(one, head, 3).findings == checked(other, head, 3).findings == []


@pytest.mark.parametrize(
    ("model_type", "name", "k", "per_step"),
    [
        ("glm4_moe", "vllm@0.32+gpu", 3, True),
        ("glm4_moe", "vllm@0.32+gpu", 1, False),
        ("glm4_moe", "vllm@0.32+cpu", 6, False),
        ("hy_v3", "vllm@0.28", 2, False),  # experts get the older runner
        ("hy_v3", "vllm@0.29", 2, True),
        ("qwen3_5", "vllm@0.33", 2, False),  # its count has another name
        ("qwen3_5", "vllm@0.34", 2, True),
        ("minimax_m3_vl", "vllm", 3, False),
        ("mimo_v2", "vllm", 4, False),
        ("hy_v3", "sglang", 4, False),
    ],
)
def test_who_runs_a_module_for_each_step(head_of, model_type, name, k, per_step):
    assert served_maths(release(name), head_of(model_type, 3), k).per_step is per_step


def test_a_target_that_is_named_for_the_newer_runner_gets_it(head_of):
    unnamed = head_of("deepseek_v3", 2, architectures=["DeepseekV3ForCausalLM"])
    named = head_of("deepseek_v4", 2, architectures=["DeepseekV4ForCausalLM"])
    assert checked("vllm@0.28", unnamed, 2).verdict is Verdict.FINE
    assert checked("vllm@0.28", named, 2).verdict is Verdict.UNKNOWN


def test_shared_indices_and_a_module_for_each_step_exclude_each_other(head_of):
    head = head_of("glm_moe_dsa", 2, **SHARING)
    before, after = (served_maths(release(name), head, 2) for name in ("vllm@0.33", "vllm@0.34"))
    assert changes(before, after) == {"per_step": False, "shares_indices": True}


@pytest.mark.parametrize(
    ("model_type", "name", "k", "said", "fewer"),
    [
        ("glm4_moe", "vllm@0.11", 5, "a multiple", 4),
        ("qwen3_5", "vllm", 3, "a multiple", 2),
        ("mimo", "vllm@0.28", 2, "only the first", 1),
        ("nemotron_h", "vllm", 2, "only with one module", None),
        ("deepseek_v3", "sglang", 1, "only with one module", None),
        ("step3p5", "sglang", 3, "cannot exceed", 1),
    ],
)
def test_what_stops_a_release_with_two_modules(head_of, model_type, name, k, said, fewer):
    head = head_of(model_type, 2)
    attempt = checked(name, head, k)
    [finding] = attempt.findings
    assert (attempt.verdict, finding.code) == (Verdict.NO_START, Code.ENGINE_STEPS)
    assert said in finding.message
    assert finding.fix.startswith(f"Use a k of {fewer}." if fewer else "Another engine")
    assert served_maths(release(name), head, k) is None


@pytest.mark.parametrize(
    ("model_type", "modules", "fields", "name", "k", "said", "fewer"),
    [
        ("glm4_moe", 2, {}, "vllm", 4, "starts again", 2),
        ("glm4_moe", 2, {}, "vllm@0.31", 2, "first module's last norm", 1),
        ("qwen3_next", 2, {}, "vllm@0.33", 2, "runs the first module", 1),
        ("qwen3_5", 2, {}, "vllm@0.29", 3, "takes or refuses", 2),
        ("exaone4_5", 2, {}, "vllm", 2, "one module or several", 1),
        ("glm5_next", 2, {}, "vllm@0.33", 2, "one module or several", 1),
        ("step3p5", 3, {}, "vllm@0.32+cpu", 3, "never reads the prompt", 1),
        ("qwen3_next", 1, {}, "vllm@0.17", 3, "the target's state again", 1),
        ("glm_moe_dsa", 1, SHARING, "vllm@0.24", 3, "first rows", 1),
        ("exaone_moe", 1, SLIDING, "vllm@0.27", 3, "leaves RoPE out", None),
        ("exaone4_5", 1, {}, "vllm@0.21", 1, "a second time", None),
        ("mimo", 2, {}, "sglang", 1, "the same one", None),
        ("qwen3_next", 2, {}, "sglang", 1, "the others' tensors", None),
        ("mimo_v2", 3, {}, "sglang", 3, "rejected", 1),
        ("step3p5", 3, {}, "sglang@0.5.14", 2, "CUDA graphs", 1),
        ("glm_moe_dsa", 1, SHARING, "sglang@0.5.14", 3, "the second step chose", 1),
        ("step3p5", 3, {"tensors": OWN_EMBEDDING}, "sglang", 1, "reads last", None),
        ("step3p5", 3, {"num_hidden_layers": 2}, "sglang", 1, "layer 45", None),
        ("glm4_moe_lite", 1, {}, "sglang@0.5.12", 1, "no latent attention", None),
        ("hy_v3", 1, {}, "sglang@0.5.15", 1, "never loads", None),
    ],
)
def test_what_the_flags_cannot_express_is_unknown(head_of, model_type, modules, fields, name, k, said, fewer):
    head = head_of(model_type, modules, **fields)
    attempt = checked(name, head, k)
    [finding] = attempt.findings
    assert (attempt.verdict, finding.code) == (Verdict.UNKNOWN, Code.NOT_COVERED)
    assert said in finding.message
    assert finding.fix.startswith(f"Use a k of {fewer}." if fewer else "The engine itself")
    assert served_maths(release(name), head, k) is None


def test_the_plain_commands(head_of):
    head = head_of("qwen3_next")
    vllm, sglang = (head_command(release(name), head, deployment_of(head), LAUNCH) for name in ENGINES)
    assert vllm == """vllm serve org/model --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""
    assert sglang == (
        "python -m sglang.launch_server --model-path org/model --speculative-algorithm EAGLE "
        "--speculative-eagle-topk 1 --speculative-num-steps 3 --speculative-num-draft-tokens 4"
    )


def test_commands_carry_the_deployment(head_of):
    head = head_of("glm4_moe")
    deployment = deployment_of(head, Serving(tensor_parallel=4), k=2, temperature=0.7, sample_drafts=True)
    vllm, sglang = (head_command(release(name), head, replace(deployment, dtype="float16"), LAUNCH) for name in ENGINES)
    assert speculation_in(vllm) == {
        "method": "mtp",
        "num_speculative_tokens": 2,
        "draft_sample_method": "probabilistic",
    }
    assert "--tensor-parallel-size 4" in vllm
    for words in ("--speculative-num-steps 2", "--speculative-use-rejection-sampling", "--tp-size 4"):
        assert words in sglang
    assert all("--dtype float16" in command and '"temperature": 0.7' in command for command in (vllm, sglang))


def test_sglang_takes_a_tree_or_a_schedule(head_of):
    head = head_of("glm4_moe")
    tree = head_command(release("sglang"), head, deployment_of(head, tree=Tree(3, 2, 6)), LAUNCH)
    assert "--speculative-eagle-topk 2 --speculative-num-steps 3 --speculative-num-draft-tokens 6" in tree
    deployment = replace(deployment_of(head), schedule=((1, 8, 5), (9, 64, 1)))
    written, served = head_command(release("sglang"), head, deployment, LAUNCH).split(" && ")
    assert "--speculative-num-steps 5" in served
    assert f"--speculative-adaptive-config {written.split()[-1]}" in served


def test_the_head_is_read_at_the_targets_revision(head_of):
    head = head_of("glm4_moe")
    launch = Launch(ModelRef("org/model", "abc"), ModelRef("org/other", "def", download="hf download org/other"))
    vllm, sglang = (head_command(release(name), head, deployment_of(head), launch) for name in ENGINES)
    assert speculation_in(vllm)["revision"] == "abc"
    assert all("--revision abc" in command and "org/other" not in command for command in (vllm, sglang))
    assert "--speculative-draft-model-revision" not in sglang


def test_a_head_shares_a_latent_caches_dtype(head_of):
    head = head_of("deepseek_v32", index_topk=16)
    deployment = deployment_of(head, Serving(kv_cache_dtype="fp8"))
    assert deployment.has_latent_cache
    assert "kv_cache_dtype" not in speculation_in(head_command(release("vllm"), head, deployment, LAUNCH))


@pytest.mark.parametrize(
    ("model_type", "last", "mended", "word"),
    [
        ("exaone_moe", "vllm@0.19", "vllm@0.20", "--no-enable-prefix-caching"),
        ("qwen3_5", "sglang@0.5.13", "sglang@0.5.14", "--disable-radix-cache"),
    ],
)
def test_some_releases_need_their_prefix_cache_off(head_of, model_type, last, mended, word):
    head = head_of(model_type)
    commands = [head_command(release(name), head, deployment_of(head), LAUNCH) for name in (last, mended)]
    assert [word in shlex.split(command) for command in commands] == [True, False]


def test_an_assistant_is_named_and_downloaded_first(head_of):
    deployment = deployment_of(head_of("gemma4_text"), k=4)
    launch = replace(LAUNCH, draft=ModelRef("./assistant", download="hf download org/assistant"))
    vllm, sglang = (assistant_command(release(name), deployment, launch) for name in ENGINES)
    assert speculation_in(vllm) == {"method": "mtp", "model": "./assistant", "num_speculative_tokens": 4}
    assert (
        "--speculative-algorithm NEXTN --speculative-draft-model-path ./assistant --speculative-num-steps 4" in sglang
    )
    assert all(command.startswith("hf download org/assistant && ") for command in (vllm, sglang))


def test_some_releases_lose_the_layer_types_of_steps_head(head_of):
    head = head_of("step3p5", 1, layer_types=["full_attention"] * 46)
    verdicts = [checked(name, head, 1).verdict for name in ("vllm@0.18", "vllm@0.19", "vllm@0.32+gpu", "vllm@0.33")]
    assert verdicts == [Verdict.FINE, Verdict.NO_START, Verdict.NO_START, Verdict.FINE]


@pytest.mark.parametrize(("k", "printed"), [(2, None), (3, 3)])
def test_a_printed_command_states_any_k_but_the_heads_own(head_of, k, printed):
    head, options = head_of("glm4_moe", 2), Options(decoding=Decoding(k=k))
    deployment = resolve_deployment(options, head.model, [head], is_measured=False)
    assert options_for(deployment, head, options).decoding.k == printed
