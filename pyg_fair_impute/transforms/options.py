"""Options as dataclass fields, each with its default, its description and its check."""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import Field, field, fields
from functools import partial
from typing import Any

from pyg_fair_impute.constraints.registry import PROJECTIONS, get_projection_names
from pyg_fair_impute.data import checks
from pyg_fair_impute.data.graph import DEFAULT_WEIGHT, check_weight_name
from pyg_fair_impute.data.nodes import check_attr
from pyg_fair_impute.data.relations import check_relations
from pyg_fair_impute.data.sens import get_attribute_names

# Takes an option's name and value, and returns the value in built-in types, or raises.
Check = Callable[[str, Any], Any]


def bind_check(check: Callable[..., Any], *arguments: Any) -> Check:
    """Return ``check`` with the ``arguments`` that follow the name and the value."""
    return lambda name, value: check(name, value, *arguments)


def declare_option(default: Any, description: str, check: Check, **field_options: Any) -> Any:
    """Return a dataclass field. If its default is None, that value skips the check."""

    def check_unless_none(name: str, value: Any) -> Any:
        return None if value is None and default is None else check(name, value)

    metadata = {"text": description, "check": check_unless_none}
    return field(default=default, metadata=metadata, **field_options)


def build_docstring(cls: Any) -> str:
    """Return the class's docstring, with every option listed before its example."""
    text, heading, example = inspect.cleandoc(cls.__doc__ or "").partition("\n\nExample:")
    return f"{text}\n\nArgs:{''.join(map(format_option_doc, fields(cls)))}{heading}{example}"


def format_option_doc(option: Field[Any]) -> str:
    line = f"    {option.name}: {option.metadata.get('text', 'See above.')}"
    return "\n" + textwrap.fill(line, 92, subsequent_indent=" " * 8)


def declare_projection(has_dynamics: bool) -> Any:
    """Return the field ``projection``, whose choices are the registered projections."""
    names = get_projection_names(has_dynamics)
    return declare_option(
        "match",
        " ".join(f'``"{name}"`` {PROJECTIONS[name].description}' for name in names),
        lambda name, value: checks.check_choice(name, value, *get_projection_names(has_dynamics)),
    )


declare_sens = partial(
    declare_option,
    "sens",
    "The node attribute that holds the groups, or a tuple of attributes for their intersections. "
    "Every distinct value is a group, −1 included. At most 64.",
    lambda _, value: value if isinstance(value, str) else get_attribute_names(value),
)

# The description of each of these depends on the transform.
declare_unknown_group = partial(
    declare_option, None, check=lambda _, value: checks.to_builtin(value)
)
declare_attr = partial(declare_option, "x", check=lambda _, value: check_attr(value))
declare_seed = partial(declare_option, 0, check=bind_check(checks.check_integer, 0))
declare_relations = partial(declare_option, None, check=lambda _, value: check_relations(value))
declare_edge_weight = partial(
    declare_option, DEFAULT_WEIGHT, check=lambda _, value: check_weight_name(value)
)
