"""The reference pages, found from each `__all__` and from what its members return."""

import importlib
import inspect
import pkgutil
import re
import sys
from functools import cache

import milr_stats

#: `sklearn` is not in the package's `__all__`, since importing it needs an extra.
MODULES = [
    "milr_stats",
    *(f"milr_stats.{n}" for n in milr_stats.__all__ if inspect.ismodule(getattr(milr_stats, n))),
    "milr_stats.sklearn",
]
#: What these layers define is machinery, even where a public class such as a rule carries it.
_INTERNAL = {"frames", "likelihood"}
_LIBRARIES = {"statsmodels": "statsmodels", "sklearn": "scikit-learn"}


def reference_pages() -> dict[str, str]:
    """Return the reStructuredText of each page, by file name without its extension."""
    sections = {module: exported(module) for module in MODULES}
    public = {path: item for section in sections.values() for path, item in section.items()}
    sections["What they return"] = returned = returned_classes(list(public.values()))

    pages = {path: _page(path, item, path in public) for path, item in (public | returned).items()}
    index = _heading("Reference", "=") + _directive("toctree::", [":hidden:", "", *pages])
    for title, section in sections.items():
        names = [f"~{path}" for path in section]
        index += _heading(title, "-") + _directive("autosummary::", [":nosignatures:", "", *names])
    return {"index": index, **pages}


def exported(module_name: str) -> dict[str, object]:
    module = importlib.import_module(module_name)
    items = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    return {path: item for path, item in items.items() if not inspect.ismodule(item)}


def returned_classes(public: list) -> dict[str, type]:
    """Follow return annotations to the package's documented classes, and on from those."""
    found = list(public)
    for item in found:
        sources = _members(item).values() if inspect.isclass(item) else [item]
        for source in sources:
            found += [cls for cls in _annotated_classes(source) if cls not in found]
    classes = sorted(found[len(public) :], key=lambda cls: cls.__name__)
    return {f"{cls.__module__}.{cls.__name__}": cls for cls in classes}


def _annotated_classes(member: object) -> list[type]:
    function = inspect.unwrap(_function_of(member))
    if not inspect.isfunction(function) or not function.__doc__:
        return []
    # Annotations are text, and may name a class that is imported only for the type checker.
    scope = _own_classes() | vars(sys.modules[function.__module__])
    words = dict.fromkeys(re.findall(r"\w+", str(function.__annotations__.get("return", ""))))
    named = [scope.get(word) for word in words if not word.startswith("_")]
    return [cls for cls in named if inspect.isclass(cls) and _is_own(cls) and cls.__doc__]


def _function_of(member: object) -> object:
    """Look inside a property, a cached property or a class method."""
    inner = (getattr(member, name, None) for name in ("fget", "func", "__func__"))
    return next(filter(None, inner), member)


def _is_own(cls: type) -> bool:
    package, layer, *_ = f"{cls.__module__}.".split(".")
    return package == "milr_stats" and layer not in _INTERNAL


@cache
def _own_classes() -> dict[str, type]:
    names = [found.name for found in pkgutil.walk_packages(milr_stats.__path__, "milr_stats.")]
    modules = [sys.modules[name] for name in names if name in sys.modules]
    classes = [cls for module in modules for _, cls in inspect.getmembers(module, inspect.isclass)]
    return {cls.__name__: cls for cls in classes if _is_own(cls)}


def _members(cls: type, library: str | None = None) -> dict[str, object]:
    """Return the public methods and properties defined in this package, or in `library`."""
    members = {}
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        wanted = owner.__module__.startswith(library) if library else _is_own(owner)
        if wanted and not name.startswith("_") and callable(_function_of(vars(owner).get(name))):
            members[name] = vars(owner)[name]
    return members


def _page(path: str, item: object, is_exported: bool) -> str:
    module, _, name = path.rpartition(".")
    title = path.removeprefix("milr_stats.") if is_exported else name
    page = _heading(title, "=") + f".. currentmodule:: {module}\n\n"
    if not inspect.isclass(item):
        return page + f".. autofunction:: {name}\n"
    members = ", ".join(_members(item))
    options = [f":members: {members}", ":undoc-members:"] if members else []
    # Users never construct what is returned to them, so its arguments are left out.
    page += _directive(f"autoclass:: {name}{'' if is_exported else '()'}", options)
    # Other libraries' docstrings link to their own manuals, so their members are only named.
    for library, shown in _LIBRARIES.items():
        if inherited := ", ".join(f"``{member}``" for member in _members(item, library)):
            page += f"Inherited from {shown}: {inherited}.\n\n"
    return page


def _heading(text: str, rule: str) -> str:
    return f"{text}\n{rule * len(text)}\n\n"


def _directive(head: str, lines: list[str]) -> str:
    return f".. {head}\n" + "".join(f"   {line}\n" for line in lines) + "\n"
