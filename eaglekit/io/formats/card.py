"""A model card's metadata and text, through huggingface-hub's own classes."""

from pathlib import Path

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.text import read_text


class Card:
    """It goes through `RepoCard`, which keeps every key as it is, where `ModelCard` would rebuild some."""

    def __init__(self, content: str) -> None:
        from huggingface_hub.repocard import REGEX_YAML_BLOCK, RepoCard

        header = REGEX_YAML_BLOCK.search(content)
        self._card = RepoCard(content if header else f"---\n{{}}\n---\n{content}")
        self._comments = [line for line in header[2].splitlines() if line.startswith("#")] if header else []
        self.data = self._card.data
        self.text = self._card.text

    def content(self) -> str:
        """YAML's own comments come first."""
        self._card.text = self.text
        opening, _, rest = str(self._card).partition("\n")
        return "\n".join([opening, *self._comments, rest])


def read_card(path: Path) -> Card:
    import yaml

    try:
        return Card(read_text(path, limits.RECIPE_BYTES))
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        message = f"The metadata of {path.name} is not valid: {reason:.200}"
        raise EaglekitError(Code.BAD_FILE, message, "Correct it.") from error
