"""Classes and what they inherit, hold and read, found by parsing a package."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name

_HOLDERS = ("self.model", "self.language_model")
# The names under which engines hold a drafter's config, each with the part of it that they mean.
_CONFIG_NAMES = {
    "config": "",
    "hf_config": "",
    "config_dict": "",
    "eagle_config": "eagle_config.",
    "drafter_config": "eagle_config.",
}


@dataclass(frozen=True)
class Class:
    module: str
    node: ast.ClassDef

    @property
    def name(self) -> str:
        return self.node.name


def strings(node: ast.AST) -> set[str]:
    return {each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)}


def assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """What each statement assigns to, as written, and its value."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield ast.unparse(node.targets[0]), node.value
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield ast.unparse(node.target), node.value


@cache
def _all_assignments(node: ast.AST) -> list[tuple[str, ast.expr]]:
    return list(assignments(ast.walk(node)))


def assigned(node: ast.AST, *names: str) -> list[ast.expr]:
    return [value for name, value in _all_assignments(node) if name in names]


def functions(node: ast.AST, name: str) -> list[ast.FunctionDef]:
    return [each for each in ast.walk(node) if isinstance(each, ast.FunctionDef) and each.name == name]


def _accesses(node: ast.AST) -> Iterator[tuple[ast.expr, object]]:
    """Each object and key in `a.key`, `a["key"]`, `a.get("key")`, `getattr(a, "key")` and `hasattr(a, "key")`."""
    for each in ast.walk(node):
        match each:
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=key), *_]):
                yield owner, key
            case ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[ast.Constant(value=key), *_]):
                yield owner, key
            case ast.Subscript(value=owner, slice=ast.Constant(value=key), ctx=ast.Load()):
                yield owner, key
            case ast.Attribute(value=owner, attr=key, ctx=ast.Load()) if key != "get":
                yield owner, key


def fields_read(*nodes: ast.AST) -> set[str]:
    fields = set()
    for node in nodes:
        for owner, key in _accesses(node):
            name = ast.unparse(owner).rpartition(".")[2]
            if name in _CONFIG_NAMES:
                fields.add(f"{_CONFIG_NAMES[name]}{key}")
    return fields


@cache
def _defaults(node: ast.ClassDef) -> dict[str, str]:
    """Of its constructor's parameters, as written."""
    defaults: dict[str, str] = {}
    for constructor in functions(node, "__init__"):
        arguments = constructor.args
        pairs = [
            *zip(reversed(arguments.args), reversed(arguments.defaults), strict=False),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        defaults |= {argument.arg: ast.unparse(value) for argument, value in pairs if value}
    return defaults


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's own, as they run on an NVIDIA GPU."""
    for statement in body:
        if isinstance(statement, ast.If):
            test = ast.unparse(statement.test)
            is_skipped = test == "TYPE_CHECKING" or ("is_rocm" in test and "not " not in test)
            first, second = statement.body, statement.orelse
            yield from _statements(second + first if is_skipped else first + second)
        elif isinstance(statement, ast.Try):
            yield from _statements(statement.body)
        else:
            yield statement


class Package:
    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files
        _all_assignments.cache_clear()  # or every package that was read would stay in memory
        _defaults.cache_clear()
        self.tree = cache(self._tree)
        self.ancestors = cache(self._ancestors)
        self.nesting = cache(self._nesting)

    def modules(self, parent: str) -> list[str]:
        """Those directly in it."""
        folder = parent.replace(".", "/")
        paths = [path for path in self._files if path.rpartition("/")[0] == folder and path.endswith(".py")]
        return [path.removesuffix(".py").replace("/", ".") for path in sorted(paths)]

    def _init_file(self, module: str) -> str | None:
        return self._files.get(module.replace(".", "/") + "/__init__.py")

    def _tree(self, module: str) -> ast.Module:
        """Empty for a module that the package lacks."""
        return ast.parse(self._files.get(module.replace(".", "/") + ".py") or self._init_file(module) or "")

    def _imported_from(self, module: str, statement: ast.ImportFrom) -> str:
        home = module if self._init_file(module) is not None else module.rpartition(".")[0]
        return resolve_name("." * statement.level + (statement.module or ""), home)

    def find(self, module: str, name: str, *, before: ast.AST | None = None) -> Class | None:
        """The class that a name stands for in a module. `before` is a class that takes its own base's name."""
        for statement in _statements(self.tree(module).body):
            match statement:
                case ast.ClassDef() if statement.name == name and statement is not before:
                    return Class(module, statement)
                case ast.ImportFrom(names=aliases):
                    for alias in aliases:
                        source = self._imported_from(module, statement)
                        if (alias.asname or alias.name) == name and source != module:
                            return self.find(source, alias.name)
                case ast.Assign(targets=[ast.Name(id=target)], value=ast.Name(id=other)) if target == name:
                    return self.find(module, other)
        return None

    def _ancestors(self, found: Class) -> list[Class]:
        """Itself first. Classes of other packages are left out."""
        lineage = [found]
        for base in found.node.bases:
            name = ast.unparse(base).partition("[")[0]
            if (parent := self.find(found.module, name, before=found.node)) and parent != found:
                lineage += self.ancestors(parent)
        return lineage

    def inherits(self, found: Class, name: str) -> bool:
        return any(each.name == name for each in self.ancestors(found))

    def method(self, found: Class, name: str) -> tuple[Class, ast.FunctionDef] | None:
        for owner in self.ancestors(found):
            for statement in owner.node.body:
                if isinstance(statement, ast.FunctionDef) and statement.name == name:
                    return owner, statement
        return None

    def attribute(self, found: Class, name: str) -> tuple[Class, ast.expr] | None:
        for owner in self.ancestors(found):
            if value := dict(assignments(owner.node.body)).get(name):
                return owner, value
        return None

    def sets(self, found: Class, *names: str) -> bool:
        return any(assigned(owner.node, *names) for owner in self.ancestors(found))

    def _classes_named_in(self, found: Class, owner: Class, node: ast.AST) -> Iterator[Class]:
        """Directly, or through a parameter's default, a class attribute or the method `_init_model`."""
        for each in ast.walk(node):
            match each:
                case ast.Name(id=name):
                    default = _defaults(owner.node).get(name, name)
                    yield from filter(None, [self.find(owner.module, default)])
                case ast.Attribute(value=ast.Name(id="self"), attr="_init_model" as name):
                    if builder := self.method(found, name):
                        yield from self._classes_named_in(found, builder[0], builder[1].body[-1])
                case ast.Attribute(value=ast.Name(id="self"), attr=name):
                    if attribute := self.attribute(found, name):
                        yield from self._classes_named_in(found, *attribute)

    def _held(self, found: Class) -> Class | None:
        for owner in self.ancestors(found):
            for value in assigned(owner.node, *_HOLDERS):
                if held := next(self._classes_named_in(found, owner, value), None):
                    return held
        return None

    def _nesting(self, found: Class) -> list[Class]:
        """Itself, the language model that it holds, and so on down to the decoder, as far as the source names them."""
        chain = [found]
        while (held := self._held(chain[-1])) and held not in chain:
            chain.append(held)
        return chain

    def holds_unnamed_model(self, found: Class) -> bool:
        """Whether the class at its core is chosen only at run time."""
        return self.sets(self.nesting(found)[-1], *_HOLDERS)

    def model_types(self, parent: str) -> set[str]:
        """Those of the config classes in a package."""
        values = (value for module in self.modules(parent) for value in assigned(self.tree(module), "model_type"))
        return {value.value for value in values if isinstance(value, ast.Constant) and isinstance(value.value, str)}


def yarn_fields(module: ast.AST) -> set[str]:
    """Those that the branch for YaRN passes on."""
    for node in ast.walk(module):
        if isinstance(node, ast.If) and "yarn" in strings(node.test):
            return {field for statement in node.body for field in strings(statement)}
    return set()
