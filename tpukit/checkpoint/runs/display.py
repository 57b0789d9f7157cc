"""Displays runs and checkpoints as tables, in a notebook and in a terminal."""

import collections
import html
from collections.abc import Sequence
from typing import Any, override

from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs import plots, summary
from tpukit.checkpoint.runs.summary import RunSummary

MAX_SETTINGS_PER_ROW = 4


class _Table[T](list[T]):
    """A list that prints as a table, with one row for each element."""

    def _format_rows(self) -> list[dict[str, str]]:
        """Returns the cells of each row, by column name."""
        raise NotImplementedError

    def _format_cells(self) -> list[list[str]]:
        """Returns the header and then each row, without the columns that are empty."""
        rows = self._format_rows()
        names = dict.fromkeys(name for row in rows for name in row)
        header = [name for name in names if any(row.get(name) for row in rows)]
        return [header, *([row.get(name, "") for name in header] for row in rows)]

    def _format_footer(self) -> str:
        """Returns the line that follows the table, if any."""
        return ""

    @override
    def __str__(self) -> str:
        rows = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, self._format_footer()]).rstrip() or "[]"

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Prints the table in a frontend of IPython that has no HTML."""
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        """Returns the HTML table that IPython displays, or None if it would be empty."""
        lines = []
        for index, row in enumerate(self._format_cells()):
            tag = "td" if index else "th"
            # Only the last column, which has the settings, is long enough to wrap.
            styles = ["white-space:nowrap"] * (len(row) - 1) + [""]
            cells = (
                f'<{tag} style="text-align:left;{style}">{html.escape(cell)}</{tag}>'
                for cell, style in zip(row, styles, strict=True)
            )
            lines.append(f"<tr>{''.join(cells)}</tr>")
        footer = html.escape(self._format_footer())
        return f"<table>{''.join(lines)}</table><p>{footer}</p>" if self else None


class CheckpointList(_Table[Checkpoint]):
    """Lists checkpoints, renders as a table in a notebook, and plots the run's metrics."""

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        # A "final" checkpoint replaces the "finished" one at its step, which may still be the best.
        final_steps = {checkpoint.step for checkpoint in checkpoints if checkpoint.kind == "final"}
        super().__init__(
            c for c in checkpoints if c.kind != "finished" or c.step not in final_steps
        )
        self._all_checkpoints = checkpoints

    @override
    def _format_rows(self) -> list[dict[str, str]]:
        return [
            {"step": str(checkpoint.step)}
            | {"epoch": "" if checkpoint.epoch is None else str(checkpoint.epoch)}
            | {name: f"{value:.4g}" for name, value in checkpoint.metrics.items()}
            for checkpoint in self
        ]

    def plot(self) -> Any:
        """Plots each metric by step, and marks the best checkpoint, saves, interrupts and crashes.

        Example:

        ```python
        tpukit.list_checkpoints("run").plot().savefig("run.png")
        ```

        Returns:
            A matplotlib `Figure` with one subplot per metric.

        Raises:
            TpukitError: If matplotlib is not installed.
            CheckpointError: If no metric has been saved.
        """
        return plots.plot_run(self._all_checkpoints)


class RunList(_Table[RunSummary]):
    """Lists runs, renders as a table in a notebook, and overlays their metrics in a plot."""

    @override
    def _format_rows(self) -> list[dict[str, str]]:
        short_names = self._get_short_names()
        names_by_id = dict(zip((run.id for run in self), short_names, strict=True))
        common_settings = self._find_common_settings()
        return [
            {
                "name": run.name or "",
                "id": run.id,
                "status": run.status,
                "progress": summary.format_progress(run.checkpoints[-1]) if run.checkpoints else "",
                "best": _format_best(run),
                "last": _format_last_loss(run),
                "saved": f"{run.saved_at:%Y-%m-%d %H:%M}" if run.saved_at else "",
                "continues": names_by_id.get(run.parent or "", run.parent or ""),
                "settings": _format_settings(
                    [item for item in run.settings.items() if item not in common_settings],
                    MAX_SETTINGS_PER_ROW,
                ),
            }
            for run in self
        ]

    @override
    def _format_footer(self) -> str:
        settings = _format_settings(self._find_common_settings(), 2 * MAX_SETTINGS_PER_ROW)
        return settings and f"Most runs have {settings}."

    def _find_common_settings(self) -> list[tuple[str, str]]:
        """Returns the settings that most runs share, if the rows can't show all settings."""
        counts = collections.Counter(item for run in self for item in run.settings.items())
        is_crowded = any(len(run.settings) > MAX_SETTINGS_PER_ROW for run in self)
        return [
            item for item, count in counts.items() if is_crowded and count > max(1, len(self) / 2)
        ]

    def _get_short_names(self) -> list[str]:
        return summary.get_short_names([(run.name, run.id) for run in self])

    def plot(self) -> Any:
        """Overlays the curves of the runs, and marks the best checkpoint of each.

        Example:

        ```python
        tpukit.list_runs().plot().savefig("runs.png")
        ```

        Returns:
            A matplotlib `Figure` with one row of subplots per metric.

        Raises:
            TpukitError: If matplotlib is not installed.
            CheckpointError: If no metric has been saved.
        """
        return plots.plot_runs(self._get_short_names(), [run.checkpoints for run in self])


def _format_best(run: RunSummary) -> str:
    epoch_suffix = f" at epoch {run.best_epoch}" if run.best_epoch else ""
    return "" if run.best is None else f"{run.monitor} {run.best:.4g}{epoch_suffix}"


def _format_last_loss(run: RunSummary) -> str:
    """Returns the loss at the latest checkpoint of `run`, if it has no best score to show."""
    metrics = run.checkpoints[-1].metrics if run.checkpoints and run.best is None else {}
    return next((f"{key} {metrics[key]:.4g}" for key in ("val_loss", "loss") if key in metrics), "")


def _format_settings(settings: list[tuple[str, str]], max_count: int) -> str:
    """Returns the first `max_count` of `settings`, which are pairs of a label and a value."""
    parts = [f"{label}: {value}" for label, value in settings[:max_count]]
    omitted_count = len(settings) - len(parts)
    return "; ".join([*parts, f"and {omitted_count} more"] if omitted_count else parts)
