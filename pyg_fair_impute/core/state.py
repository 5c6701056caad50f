"""The state that ``fit`` records and a fitted transform reads."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Mode(Enum):
    """How a run of the pipeline treats the statistics of its graph."""

    CALL = auto()  # Compute them, and store nothing.
    FIT = auto()  # Compute and store them.
    SERVE = auto()  # Read those of the fit, and compute none from the new nodes.


@dataclass(frozen=True)
class StateKey[Value]:
    """The name and type of one entry of a ``FittedState``, declared by the module that uses it.

    Attributes:
        index: Distinguishes the entries of one kind, such as one for each column.
    """

    name: str
    index: tuple[Hashable, ...] = ()

    def with_index(self, *index: Hashable) -> "StateKey[Value]":
        return StateKey(self.name, index)

    def __str__(self) -> str:
        return " ".join([self.name, *map(repr, self.index)])


# The keys of the enclosing scopes, followed by the entry's own.
StatePath = tuple[StateKey[Any], ...]


@dataclass(frozen=True, eq=False)
class FittedState:
    """A typed store of statistics, in which each entry is written once.

    A call, a fit and a fitted transform run the same code, and the methods here act according to
    ``mode``. Reading an entry that the fit did not write raises, and so does writing one twice.
    """

    mode: Mode
    entries: dict[StatePath, Any] = field(default_factory=dict, repr=False)
    scope: StatePath = field(default=(), repr=False)

    def learn_value[Value](self, key: StateKey[Value], compute: Callable[[], Value]) -> Value:
        """Return ``compute()``, which a fit also stores, or the stored value when serving."""
        if self.mode is Mode.SERVE:
            return self.get_value(key)
        value = compute()
        self.record_value(key, lambda: value)
        return value

    def learn_shared_value[Value](
        self, key: StateKey[Value], compute: Callable[[], Value]
    ) -> Value:
        """Like ``learn_value``, for a statistic that several steps use: a fit stores the first."""
        if self.entries and (*self.scope, key) in self.entries:
            return self.get_value(key)
        return self.learn_value(key, compute)

    def record_value[Value](self, key: StateKey[Value], compute: Callable[[], Value]) -> None:
        """Store a value that only serving needs. ``compute`` is called in a fit alone."""
        if self.mode is not Mode.FIT:
            return
        value = compute()
        if (*self.scope, key) in self.entries:
            raise ValueError(
                f"The fit has already stored the {key}: give each statistic its own name, and "
                "learn it once"
            )
        self.entries[*self.scope, key] = value

    def replace_value[Value](self, key: StateKey[Value], value: Value) -> None:
        """In a fit, replace an entry that must already exist."""
        if self.mode is Mode.FIT:
            self.get_value(key)
            self.entries[*self.scope, key] = value

    def recall_value[Value](self, key: StateKey[Value]) -> Value | None:
        """Return the stored value when serving, and None in the modes that compute it."""
        return self.get_value(key) if self.mode is Mode.SERVE else None

    def get_value[Value](self, key: StateKey[Value]) -> Value:
        """Return the stored value, or raise if there is none."""
        try:
            return self.entries[*self.scope, key]
        except KeyError:
            raise ValueError(
                f"The fit stored no {key}: fit again. In an imputer of your own, solve must call "
                "problem.learn with the same names on every graph"
            ) from None

    def enter_scope(self, key: StateKey[None]) -> "FittedState":
        """Return the state of a sub-problem, whose keys may equal those of another."""
        if self.mode is Mode.CALL:
            return self
        return FittedState(self.mode, self.entries, (*self.scope, key))


STATELESS = FittedState(Mode.CALL)
