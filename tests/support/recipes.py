"""Recipe files."""

import json

import yaml


def write_recipe(path, **values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(json.loads(json.dumps(values, default=str)), allow_unicode=True))
    return path
