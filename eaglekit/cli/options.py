"""Option groups. Each function's parameters are flags, and its result is the record that they spell."""

import json
import re
from dataclasses import fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from eaglekit.findings import Code, EaglekitError
from eaglekit.options import (
    MAP_CONVENTIONS,
    Conversion,
    Decoding,
    Gates,
    Overrides,
    Prompts,
    Runtime,
    Serving,
    Tree,
    parse_size,
    require,
)

_EAGLE2_TREE = (6, 10, 60)  # its Llama 3 evaluation: a depth of 5 makes 6 levels
_SETTABLE = [each.name for each in fields(Overrides) if each.name not in ("layout", "config", "taps", "rope_theta")]
_DRAFTER, _TARGET, _PROMPTS = "What the drafter's files may not say", "How the target is served", "Prompts"
_SAMPLING, _DRAFTING, _RUNTIME, _GATES, _WRITE = "Sampling", "Drafting", "Where to compute", "Gates", "What to write"

K_HELP = "Drafts in a round. Default: a block drafter's own, or 3."

Dtype = StrEnum("Dtype", ["auto", "float32", "bfloat16", "float16"])
CastDtype = StrEnum("CastDtype", ["float32", "bfloat16", "float16"])
Layout = StrEnum("Layout", ["speculators", "original"])
Answers = StrEnum("Answers", ["generated", "logged"])
GenerationConfig = StrEnum("GenerationConfig", ["auto", "none"])
Features = StrEnum("Features", ["exact", "int8"])
Embeddings = StrEnum("Embeddings", ["tie", "copy"])


def flag(*names: str, help: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False)


def numbers(text: str, name: str, kind: type = int) -> tuple[Any, ...]:
    try:
        return tuple(kind(part) for part in text.strip("[]() ").replace(",", " ").split())
    except ValueError as error:
        raise EaglekitError(Code.BAD_OPTION, f"{name} cannot be {text!r}.", "Separate numbers with commas.") from error


def recorded_taps(text: str | None) -> tuple[int, ...] | Literal["all"]:
    return "all" if text == "all" else numbers((text or "").replace("final", "-1"), "--taps")


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (RecursionError, ValueError):
        return text


def _pairs(items: list[str] | None, name: str) -> dict[str, str]:
    require(all("=" in item for item in items or ()), f"{name} takes KEY=VALUE.")
    pairs: dict[str, str] = {}
    for key, _, value in (item.partition("=") for item in items or ()):
        require(pairs.setdefault(key, value) == value, f"{name} gives {key} twice, with different values.")
    return pairs


def _object(text: str | None, name: str) -> dict[str, Any]:
    value = _value(text or "{}")
    require(isinstance(value, dict), f"{name} takes a JSON object.")
    return dict(value)


def _token_map(text: str) -> str | Path:
    if text.lower() in MAP_CONVENTIONS:
        return text.lower()
    require(
        Path(text).expanduser().is_file(), f"token_map must be {', '.join(MAP_CONVENTIONS)} or a file, not {text!r}."
    )
    return Path(text)


def _set_values(items: list[str] | None) -> dict[str, Any]:
    parts = (item.partition("=") for item in items or ())
    values = _pairs([key.replace("-", "_") + sign + text for key, sign, text in parts], "--set")
    choices = {"embedding": ("own", "target"), "head": ("own", "target"), "causal": ("true", "false", "sliding")}
    parsed: dict[str, Any] = {}
    for key, text in values.items():
        require(key in _SETTABLE, f"--set takes {', '.join(_SETTABLE)}, not {key!r}.")
        if key in ("fc_order", "rope_scaling"):
            parsed[key] = numbers(text, key) if key == "fc_order" else _object(text, key)
        elif key == "token_map":
            parsed[key] = _token_map(text)
        elif key == "mask_token_id":
            require(re.fullmatch("[0-9]{1,9}", text), f"mask_token_id must be a token's id, not {text!r}.")
            parsed[key] = int(text)
        else:
            allowed = choices.get(key, ("true", "false"))
            require(text.lower() in allowed, f"{key} must be {' or '.join(allowed)}, not {text!r}.")
            parsed[key] = _value(text.lower())
    return parsed


From = Annotated[str | None, flag("--from", help="Read it as this layout.", panel=_DRAFTER, metavar="LAYOUT")]
DraftConfig = Annotated[Path | None, flag(help="A config to use in place of its own.", panel=_DRAFTER, metavar="FILE")]
RopeTheta = Annotated[float | None, flag(help="The RoPE base it was trained with.", panel=_DRAFTER)]
Set = Annotated[
    list[str] | None, flag("--set", help=f"One of {', '.join(_SETTABLE)}.", panel=_DRAFTER, metavar="KEY=VALUE")
]


def overrides_but_taps(
    layout: From = None, draft_config: DraftConfig = None, rope_theta: RopeTheta = None, set_: Set = None
) -> Overrides:
    return Overrides(layout=layout, config=draft_config, rope_theta=rope_theta, **_set_values(set_))


def overrides(
    layout_read: From = None,
    draft_config: DraftConfig = None,
    taps: Annotated[
        str | None, flag(help="Its auxiliary layer ids; n is the input of layer n.", panel=_DRAFTER, metavar="2,15,27")
    ] = None,
    rope_theta: RopeTheta = None,
    set_: Set = None,
) -> Overrides:
    stated = None if taps is None else numbers(taps, "--taps")
    return Overrides(layout=layout_read, config=draft_config, taps=stated, rope_theta=rope_theta, **_set_values(set_))


RopeScaling = Annotated[
    str | None, flag(help="The target's RoPE scaling, such as YaRN.", panel=_TARGET, metavar="JSON")
]
HfOverrides = Annotated[str | None, flag(help="Changes to its config, as in vLLM.", panel=_TARGET, metavar="JSON")]
PipelineParallel = Annotated[bool, flag("--pipeline-parallel", help="It is split over stages.", panel=_TARGET)]
CacheDtype = Annotated[str | None, flag(help="Such as fp8. Default: what it declares.", panel=_TARGET, metavar="TYPE")]
TensorParallel = Annotated[int | None, flag(help="The GPUs that share it.", panel=_TARGET)]


def serving(
    rope_scaling: RopeScaling = None,
    hf_overrides: HfOverrides = None,
    pipeline_parallel: PipelineParallel = False,
    kv_cache_dtype: CacheDtype = None,
    tensor_parallel: TensorParallel = None,
) -> Serving:
    scaled = {"rope_scaling": _object(rope_scaling, "--rope-scaling")} if rope_scaling else {}
    changes = _object(hf_overrides, "--hf-overrides")
    others = [changes[key] for key in ("rope_scaling", "rope_parameters") if scaled and key in changes]
    require(all(other == scaled["rope_scaling"] for other in others), "--rope-scaling and --hf-overrides disagree.")
    return Serving(
        hf_overrides=changes | scaled,
        pipeline_parallel=pipeline_parallel,
        kv_cache_dtype=kv_cache_dtype,
        tensor_parallel=tensor_parallel,
    )


def serving_under_load(
    rope_scaling: RopeScaling = None,
    hf_overrides: HfOverrides = None,
    pipeline_parallel: PipelineParallel = False,
    kv_cache_dtype: CacheDtype = None,
    tensor_parallel: TensorParallel = None,
    gpu: Annotated[
        str | None, flag(help="For the speed-up, such as h200. Default: h100.", panel=_TARGET, metavar="NAME")
    ] = None,
    concurrency: Annotated[
        int | None, flag(help="Requests at once, to rank and gate at. Default: 1.", panel=_TARGET)
    ] = None,
) -> Serving:
    shared = serving(rope_scaling, hf_overrides, pipeline_parallel, kv_cache_dtype, tensor_parallel)
    return replace(shared, gpu=gpu, concurrency=concurrency)


Engines = Annotated[
    list[str] | None,
    flag("--engine", help="vllm, sglang, trtllm or llamacpp, optionally @version. Repeatable.", metavar="ENGINE"),
]


def conversion(
    engines: Engines = None,
    layout: Annotated[Layout | None, flag(help="A trainer's layout, instead of the engines'.", panel=_WRITE)] = None,
    kv_heads: Annotated[
        str | None, flag(help="Repeat or drop duplicate kv heads.", panel=_WRITE, metavar="N|target")
    ] = None,
    average_kv_heads: Annotated[
        bool, flag("--average-kv-heads", help="Allow lossy averaging, and measure it.", panel=_WRITE)
    ] = False,
    ignore_list: Annotated[
        bool, flag("--ignore-list", help="Write the quantization ignore list.", panel=_WRITE)
    ] = False,
    embeddings: Annotated[
        Embeddings | None, flag(help="Drop copies of the target's embedding and LM head, or add them.", panel=_WRITE)
    ] = None,
    target_out: Annotated[
        Path | None, flag(help="An overlay of the target, if it must change.", panel=_WRITE, metavar="DIR")
    ] = None,
    dtype: Annotated[CastDtype | None, flag(help="Cast the weights, refusing to overflow.", panel=_WRITE)] = None,
    max_shard_size: Annotated[
        str | None, flag(help="Shard the weights, as in 5GB.", panel=_WRITE, metavar="SIZE")
    ] = None,
) -> Conversion:
    require(
        kv_heads in (None, "target") or (kv_heads and kv_heads.isdecimal()), "--kv-heads takes a number or 'target'."
    )
    chosen: dict[str, Any] = {"layout": layout, "embeddings": embeddings, "dtype": dtype}
    return Conversion(
        engines=tuple(engines or ()),
        kv_heads="target" if kv_heads == "target" else int(kv_heads) if kv_heads else None,
        average_kv_heads=average_kv_heads,
        ignore_list=ignore_list,
        target_out=target_out,
        max_shard_bytes=parse_size(max_shard_size) if max_shard_size else None,
        **{name: choice.value for name, choice in chosen.items() if choice},
    )


def prompts(
    prompt_file: Annotated[
        str | None,
        flag(
            "--prompts",
            help="Text, JSON, CSV, Parquet or hf:DATASET.",
            panel=_PROMPTS,
            metavar="FILE",
        ),
    ] = None,
    limit: Annotated[int | None, flag(help="Use only the first prompts.", panel=_PROMPTS)] = None,
    system: Annotated[str | None, flag(help="A system prompt for every conversation.", panel=_PROMPTS)] = None,
    template_option: Annotated[
        list[str] | None,
        flag(help="For the chat template, as in enable_thinking=false.", panel=_PROMPTS, metavar="KEY=VALUE"),
    ] = None,
    all_turns: Annotated[
        bool, flag("--all-turns", help="Answer every turn of each conversation.", panel=_PROMPTS)
    ] = False,
    chat_template: Annotated[
        Path | None, flag(help="A Jinja template in place of the target's.", panel=_PROMPTS, metavar="FILE")
    ] = None,
    answers: Annotated[
        Answers | None, flag(help="logged: measure on the answers in --prompts.", panel=_PROMPTS)
    ] = None,
    skip_long_prompts: Annotated[
        bool, flag("--skip-long-prompts", help="Skip and count those beyond the context.", panel=_PROMPTS)
    ] = False,
) -> Prompts:
    origin: Any = answers and answers.value
    return Prompts(
        file=prompt_file,
        limit=limit,
        system=system,
        template_options={key: _value(text) for key, text in _pairs(template_option, "--template-option").items()},
        all_turns=all_turns,
        chat_template=chat_template,
        answers=origin,
        skip_long_prompts=skip_long_prompts,
    )


def tree_of(text: str) -> Tree:
    shape = _EAGLE2_TREE if text == "eagle2" else numbers(text, "--tree")
    require(len(shape) == 3, "--tree takes STEPS,TOPK,TOKENS or eagle2.")
    return Tree(*shape)


def tree_flag(help: str) -> Any:
    return flag(
        "--tree",
        help=f"Draft a tree, as SGLang sets it; or eagle2. {help}",
        panel=_DRAFTING,
        metavar="STEPS,TOPK,TOKENS",
    )


def decoding(
    k: Annotated[int | None, flag("-k", help=K_HELP, panel=_DRAFTING)] = None,
    max_k: Annotated[int | None, flag(help="Report and record up to this k. Default: 5.", panel=_DRAFTING)] = None,
    sample_drafts: Annotated[
        bool, flag("--sample-drafts", help="Sample drafts instead of taking the argmax.", panel=_DRAFTING)
    ] = False,
    draft_cost: Annotated[
        float | None, flag(help="A draft step's share of a target pass. Default: estimated.", panel=_DRAFTING)
    ] = None,
    prompt_lookup_min: Annotated[
        int | None, flag(help="The shortest n-gram to match. Default: 5.", panel=_DRAFTING)
    ] = None,
    prompt_lookup_max: Annotated[int | None, flag(help="The longest. Default: 5.", panel=_DRAFTING)] = None,
    max_new_tokens: Annotated[
        int | None, flag(help="The most. Default: a request's own, or 128.", panel=_SAMPLING)
    ] = None,
    temperature: Annotated[
        float | None, flag(help="Default: a request's own, the target's, or 0.", panel=_SAMPLING)
    ] = None,
    top_p: Annotated[float | None, flag(help="1 is off.", panel=_SAMPLING)] = None,
    top_k: Annotated[int | None, flag(help="0 is off.", panel=_SAMPLING)] = None,
    min_p: Annotated[float | None, flag(help="0 is off.", panel=_SAMPLING)] = None,
    repetition_penalty: Annotated[float | None, flag(help="1 is off.", panel=_SAMPLING)] = None,
    presence_penalty: Annotated[float | None, flag(help="0 is off.", panel=_SAMPLING)] = None,
    frequency_penalty: Annotated[float | None, flag(help="0 is off.", panel=_SAMPLING)] = None,
    generation_config: Annotated[
        GenerationConfig, flag(help="none: ignore the target's sampling defaults.", panel=_SAMPLING)
    ] = GenerationConfig.auto,
    seed: Annotated[int | None, flag(help="Default: 0.", panel=_SAMPLING)] = None,
) -> Decoding:
    defaults: Any = generation_config.value
    return Decoding(
        k=k,
        max_k=max_k,
        sample_drafts=sample_drafts,
        draft_cost=draft_cost,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        generation_config=defaults,
        seed=seed,
        prompt_lookup_min=prompt_lookup_min,
        prompt_lookup_max=prompt_lookup_max,
    )


Overwrite = Annotated[bool, flag("--overwrite", help="Replace what would otherwise be kept.", panel="Output")]
Samples = Annotated[bool, flag("--samples", help="Put some prompts and answers in the reports.", panel="Output")]
Trust = Annotated[bool, flag("--trust-remote-code", help="Let the target's own code run.", panel=_RUNTIME)]


def runtime(
    device: Annotated[str, flag(help="auto, cpu, cuda, cuda:N or mps.", panel=_RUNTIME)] = "auto",
    dtype: Annotated[
        Dtype, flag(help="auto: bfloat16 on a GPU, else float32 if it fits.", panel=_RUNTIME)
    ] = Dtype.auto,
    batch_size: Annotated[int | None, flag(help="Default: from free memory.", panel=_RUNTIME)] = None,
    max_memory: Annotated[
        list[str] | None,
        flag(help="The most to take, as in 0=70GiB or cpu=16GiB.", panel=_RUNTIME, metavar="DEVICE=SIZE"),
    ] = None,
    features: Annotated[Features, flag(help="int8: a smaller trace. Default: exact.", panel=_RUNTIME)] = Features.exact,
    no_cache: Annotated[bool, flag("--no-cache", help="Neither read nor write cached traces.", panel=_RUNTIME)] = False,
    trust_remote_code: Trust = False,
) -> Runtime:
    chosen: dict[str, Any] = {"dtype": dtype.value, "features": features.value}
    limits = _pairs(max_memory, "--max-memory")
    return Runtime(
        device=device,
        batch_size=batch_size,
        max_memory=limits,
        cache=not no_cache,
        trust_remote_code=trust_remote_code,
        **chosen,
    )


MinSpeedup = Annotated[float | None, flag(help="A floor on the estimated speed-up.", panel=_GATES)]
Precision = Annotated[
    float | None, flag(help="End once the interval is within this share of the figure.", panel=_GATES)
]


def gates(
    min_acceptance_length: Annotated[float | None, flag(help="Fail under this.", panel=_GATES)] = None,
    min_position_rates: Annotated[
        str | None, flag(help="Floors for positions 1, 2, ...", panel=_GATES, metavar="0.6,0.3")
    ] = None,
    min_category_length: Annotated[
        list[str] | None, flag(help="A floor for one category.", panel=_GATES, metavar="NAME=X")
    ] = None,
    min_speedup: MinSpeedup = None,
    baseline: Annotated[
        Path | None, flag(help="A stored JSON report to compare with.", panel=_GATES, metavar="REPORT")
    ] = None,
    tolerance: Annotated[float, flag(help="The drop allowed from it. Default: 0.03.", panel=_GATES)] = Gates.tolerance,
    require_engine: Annotated[
        bool,
        flag("--require-engine", help="Ask both model runners, and for a training run too.", panel=_GATES),
    ] = False,
    stop_early: Annotated[bool, flag("--stop-early", help="End once every gate is decided.", panel=_GATES)] = False,
    precision: Precision = None,
) -> Gates:
    rates = numbers(min_position_rates or "", "--min-position-rates", float)
    require(rates or min_position_rates is None, "--min-position-rates is blank.")
    floors = {
        name: numbers(text, name, float) for name, text in _pairs(min_category_length, "--min-category-length").items()
    }
    require(all(len(floor) == 1 for floor in floors.values()), "--min-category-length takes NAME=NUMBER.")
    return Gates(
        min_acceptance_length=min_acceptance_length,
        min_position_rates=rates,
        min_category_lengths={name: floor[0] for name, floor in floors.items()},
        min_speedup=min_speedup,
        baseline=baseline,
        tolerance=tolerance,
        require_engine=require_engine,
        stop_early=stop_early,
        precision=precision,
    )
