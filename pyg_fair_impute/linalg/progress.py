"""An optional progress bar."""

from collections.abc import Iterator, Sequence
from typing import Any

from pyg_fair_impute.linalg.processes import preserve_start_method

_DISPLAY_DELAY_SECONDS = 0.5


class Progress:
    """A progress bar over items, with the solver's iteration count. ``title=None`` hides it."""

    def __init__(self, title: str | None) -> None:
        self._title = title
        self._bar: Any = None
        self._iteration_count = 0

    def track_items[Item](self, items: Sequence[Item]) -> Iterator[Item]:
        """Yield each of ``items``, and advance the bar after it."""
        if self._title is None:
            yield from items
            return
        # In a notebook without widgets, the import alone warns.
        from tqdm.auto import tqdm

        with preserve_start_method():
            self._bar = tqdm(
                desc=self._title, total=len(items), delay=_DISPLAY_DELAY_SECONDS, miniters=0
            )
        with self._bar as bar:
            for item in items:
                yield item
                bar.update()
        self._bar = None

    def count_iteration(self) -> None:
        """Add one to the iteration count that is shown beside the bar."""
        if self._bar is not None:
            self._iteration_count += 1
            self._bar.set_postfix_str(f"{self._iteration_count} steps", refresh=False)
            self._bar.update(0)
