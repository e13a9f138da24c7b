"""Shows on standard error how far training has come."""

import contextlib
import sys
from collections.abc import Callable, Iterator

ShowProgress = Callable[[int], None]


@contextlib.contextmanager
def progress_bar(title: str, unit: str, total: int | None, is_shown: bool | None) -> Iterator[ShowProgress]:
    """Yields a function to tell how many units are done. By default only a terminal gets the bar."""
    if not (sys.stderr and sys.stderr.isatty() if is_shown is None else is_shown):
        yield lambda done: None
        return
    from rich import progress as bars  # It takes a while to import.
    from rich.console import Console

    done = bars.TextColumn(f"{{task.completed:,.0f}} {unit}")
    columns = bars.TextColumn(f"{title:10}"), bars.BarColumn(), bars.TimeElapsedColumn(), done
    with bars.Progress(
        *columns, console=Console(stderr=True, force_jupyter=False), redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)
