"""The files of a target that loading it reads. Its fingerprints cover this one list, and the loader sees no other."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eaglekit.drafters.spec.target import ADAPTER_CONFIG, GENERATION, Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.formats.checkpoint import MODELOPT_FILE, optional_object
from eaglekit.io.source import Source, open_source
from eaglekit.io.text import Json, digest
from eaglekit.prompts.conversation import Conversation
from eaglekit.trace.identity import Identity, Settings, own_samplings

ADAPTER_FOLDER = ".adapter"
_ADAPTER_FILES = re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)")
# Stored traces and baselines hold a fingerprint of exactly these names, so new ones go in _OTHER_FILES.
_TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|merges|chat_template|tekken|spiece"
    r"|(pre|video_pre)?processor_config)\.(json|model|txt|jinja)"
)
_OTHER_FILES = re.compile(
    rf"{GENERATION}|{MODELOPT_FILE}|additional_chat_templates/[^/]+\.jinja|tokenizer[\w.]*\.json|bpe\.codes"
    r"|[^/]+\.(model(\.v\w+)?|tiktoken|spm|bpe)"
)
# A target's own code can open any file beside it. These are taken to be of no use to it.
_NOT_FOR_CODE = re.compile(
    r".*\.(safetensors|bin|pth?|gguf|onnx|h5|msgpack|index\.json|md|log|pdf|png|jpe?g|gif|svg|mp4|trace)"
    r"|(licen[cs]e|notice|readme).*|eaglekit-.*|.*/.*(?<!\.py)",
    re.IGNORECASE,
)
_NAME_CODE = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_VOLATILE = ("_name_or_path", "transformers_version")


def _stable(values: Json | None) -> Json:
    return {key: value for key, value in (values or {}).items() if key not in _VOLATILE}


def _class_names(auto_map: Any) -> list[str]:
    """`auto_map` holds names, or lists of them, as `module.Class` or `owner/repository--module.Class`."""
    if isinstance(auto_map, dict):
        auto_map = list(auto_map.values())
    if isinstance(auto_map, list):
        return [name for entry in auto_map for name in _class_names(entry)]
    return [auto_map] if isinstance(auto_map, str) else []


@dataclass(frozen=True, slots=True)
class TargetFiles:
    source: Source
    weights: tuple[str, ...]
    tokenizer: tuple[str, ...]
    others: tuple[str, ...]  # an index, more templates and vocabularies, and its own code with what that may open
    own_classes: tuple[str, ...]  # that its configs name
    adapter: Source | None = None

    @property
    def _adapter_files(self) -> list[str]:
        return [file for file in self.adapter.files if _ADAPTER_FILES.fullmatch(file)] if self.adapter else []

    @property
    def _tokenizer_source(self) -> Source:
        return _tokenizer_source(self.source, self.adapter)

    def target_fingerprint(self, sha256: Callable[[str], str] | None = None) -> str:
        """By content, so that a folder and the Hub repository that it was copied from agree."""
        config = _stable(optional_object(self.source, "config.json"))
        stops = (optional_object(self.source, GENERATION) or {}).get("eos_token_id")
        described = [config, stops, list(map(sha256 or self.source.sha256, self.weights))]
        if self.adapter:
            stated = (optional_object(self.adapter, ADAPTER_CONFIG) or {}) | {"base_model_name_or_path": None}
            weights = [self.adapter.sha256(file) for file in self._adapter_files if file != ADAPTER_CONFIG]
            described.append([stated, weights])
        return digest(described)

    def tokenizer_fingerprint(self, sha256: Callable[[str], str] | None = None) -> str:
        return digest({file: (sha256 or self._tokenizer_source.sha256)(file) for file in self.tokenizer})

    def other_fingerprints(self) -> dict[str, str]:
        """By file, so that a mismatch can be named."""
        found = {file: self.source.sha256(file)[:32] for file in self.others}
        if GENERATION in found:
            found[GENERATION] = digest(_stable(optional_object(self.source, GENERATION)))
        return found

    def code_fingerprint(self, *, trusted: bool) -> str:
        """Empty unless its own code runs. Code that it takes from another repository counts by that one's commit."""
        if not (trusted and self.own_classes):
            return ""
        repositories = sorted({name.partition("--")[0] for name in self.own_classes if "--" in name})
        return digest([open_source(repository)[0].revision for repository in repositories])

    def xet_fingerprints(self) -> dict[str, str]:
        """As 0.1.0 computed them once a target that is stored with Xet had been downloaded."""

        def name_in_cache(file: str) -> str:
            return self.source.xet_hash(file) or self.source.sha256(file)

        if self.adapter or not any(map(self.source.xet_hash, (*self.weights, *self.tokenizer))):
            return {}
        return {
            "target": self.target_fingerprint(name_in_cache),
            "tokenizer": self.tokenizer_fingerprint(name_in_cache),
        }

    def link_into(self, parent: Path, *, with_weights: bool) -> Path:
        """A folder of links to these files alone, for transformers to load."""
        folder = parent / (self.source.fetch("config.json").parent.resolve().name or "target")
        _link(self.source, ("config.json", *self.others), folder)
        _link(self._tokenizer_source, self.tokenizer, folder)
        if with_weights:
            self.link_weights(folder)
        return folder

    def link_weights(self, folder: Path) -> None:
        """They are downloaded now. An adapter's lie in a folder beside this one."""
        _link(self.source, self.weights, folder)
        if self.adapter:
            _link(self.adapter, self._adapter_files, folder.with_name(ADAPTER_FOLDER))


def _link(source: Source, files: Iterable[str], folder: Path) -> None:
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).unlink(missing_ok=True)  # a target may be loaded again
        (folder / file).symlink_to(source.fetch(file).absolute())


def _tokenizer_source(base: Source, adapter: Source | None) -> Source:
    """An adapter that was saved with a tokenizer was trained with that one."""
    return adapter if adapter and "tokenizer.json" in adapter.files else base


def target_files(target: Target, *, needs_weights: bool = True) -> TargetFiles:
    source, weights = target.source, target.weight_files()
    if source and not weights and needs_weights:
        source.raise_if_unlisted()
    if not source or (needs_weights and not weights) or any(file.endswith(".gguf") for file in weights):
        raise EaglekitError(
            Code.BAD_FILE,
            f"The target {target.name} has no weights that transformers can run.",
            "Give its full folder or Hub id, or a --trace that was recorded from it.",
        )
    configs = [target.config.values, *(optional_object(source, file) or {} for file in _NAME_CODE)]
    own_classes = _class_names([config.get("auto_map") for config in configs])
    adapter = target.adapter.source if target.adapter else None
    if adapter and not {"adapter_model.safetensors", "adapter_model.bin"} & set(adapter.files):
        adapter.raise_if_unlisted()
        raise EaglekitError(Code.BAD_FILE, f"The adapter {target.name} has no weights.", "Give its full folder.")
    tokenizer = [file for file in _tokenizer_source(source, adapter).files if _TOKENIZER_FILES.fullmatch(file)]
    others = [
        file
        for file in source.files
        if _OTHER_FILES.fullmatch(file)
        or file == target.weight_index()
        or (own_classes and not _NOT_FOR_CODE.fullmatch(file))
    ]
    others = [file for file in others if file not in ("config.json", *tokenizer, *weights)]
    return TargetFiles(source, tuple(weights), tuple(tokenizer), tuple(others), tuple(own_classes), adapter)


def identify(
    files: TargetFiles, conversations: Sequence[Conversation], settings: Settings, *, trusted: bool
) -> Identity:
    return Identity(
        target=files.target_fingerprint(),
        tokenizer=files.tokenizer_fingerprint(),
        prompts=tuple(conversation.fingerprint() for conversation in conversations),
        settings=settings,
        requests=own_samplings([conversation.sampling for conversation in conversations], settings),
        files=files.other_fingerprints(),
        code=files.code_fingerprint(trusted=trusted),
        aliases=files.xet_fingerprints(),
    )
