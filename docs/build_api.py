"""Write docs/api.md from the docstrings."""

import importlib
import inspect
import re
import textwrap
from dataclasses import fields
from functools import cached_property
from pathlib import Path

from pyg_fair_impute import FairHops, FairQuantiles, Imputer
from pyg_fair_impute.transforms.base import FittableTransform
from pyg_fair_impute.transforms.constrained import ConstrainedTransform
from pyg_fair_impute.transforms.options import format_option_doc

PACKAGE = "pyg_fair_impute"
SUBPACKAGES = (
    "metrics",
    "theory",
    "datasets",
    "report",
    "evaluation",
    "nn",
    "distributed",
    "sklearn",
)
PAGE = Path(__file__).with_name("api.md")

# The base of these classes is not public, so its methods are listed under each.
INHERITED_METHODS = {"with_options": FittableTransform.with_options, "fit": FittableTransform.fit}
FITTABLE_CLASSES = Imputer, FairQuantiles, FairHops


def convert_to_markdown(docstring):
    """Convert Google-style sections to lists and code blocks."""
    parts = re.split(r"^(Args|Attributes|Returns|Raises|Examples?):\n", docstring, flags=re.M)
    blocks = [parts[0].strip()]
    for title, text in zip(parts[1::2], parts[2::2], strict=True):
        body, *trailing = re.split(r"\n\n(?=\S)", text, maxsplit=1)
        body = textwrap.dedent(body).strip()
        if title.startswith("Example"):
            blocks.append(f"```pycon\n{body}\n```")
        else:
            items = re.sub(r"^([\w*, ]+): ", r"- `\1`: ", body, flags=re.M)
            blocks.append(
                f"{title}:\n\n{items if title == 'Returns' else items.replace('    ', '  ')}"
            )
        blocks += [paragraph.strip() for paragraph in trailing]
    return re.sub(r"(?<!`)``(?!`)", "`", "\n\n".join(blocks))


def format_signature(name, function):
    """Return the signature without its annotations, which the descriptions replace."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def get_docstring(item):
    """Return the docstring, without inheriting one as ``inspect.getdoc`` would."""
    return inspect.cleandoc(item.__doc__ or "")


def iter_member_blocks(cls):
    members = vars(cls) | (INHERITED_METHODS if cls in FITTABLE_CLASSES else {})
    for name, member in members.items():
        if name.startswith("_") or not member.__doc__ or ":meta private:" in member.__doc__:
            continue
        if isinstance(member, classmethod):
            member = member.__func__
        text = convert_to_markdown(get_docstring(member))
        if inspect.isfunction(member):
            yield f"**`{format_signature(name, member)}`**: {text}"
        elif isinstance(member, property | cached_property):
            yield f"**`{name}`**: {text}"


def iter_item_blocks(name, item):
    yield f"### {name}"
    is_class = inspect.isclass(item)
    if not (is_class and issubclass(item, Exception)):
        signature = textwrap.fill(format_signature(name, item), 96, subsequent_indent="    ")
        yield f"```text\n{signature}\n```"
    docstring, common_options = get_docstring(item), []
    if is_class and issubclass(item, ConstrainedTransform) and item is not Imputer:
        # The page lists these once, where help() repeats them.
        common_options = [option for option in fields(item) if option in fields(Imputer)]
        for option in common_options:
            docstring = docstring.replace(format_option_doc(option), "")
    yield convert_to_markdown(re.sub(r"Args:(\n\n|$)", "", docstring))
    if common_options:
        yield "Its other options are those of [Imputer](#imputer)."
    if is_class:
        yield from iter_member_blocks(item)


def iter_page_blocks():
    yield "# API reference\n\n`make docs` writes this page from the docstrings."
    yield "The examples assume `import torch` and `from torch_geometric.data import Data`."
    described = []
    for path in PACKAGE, *(f"{PACKAGE}.{name}" for name in SUBPACKAGES):
        module = importlib.import_module(path)
        yield f"## {path}\n\n{convert_to_markdown(get_docstring(module))}"
        for name in module.__all__:
            item = getattr(module, name)
            if not callable(item):
                continue
            if item not in described:
                described.append(item)
                yield from iter_item_blocks(name, item)
            elif item.__name__ != name:
                yield f"### {name}\n\nAnother name for `{item.__name__}`."


def build_page():
    return "\n\n".join(iter_page_blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
