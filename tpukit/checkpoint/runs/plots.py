"""Plots the metrics that checkpoints record, for one run or several."""

from collections.abc import Sequence
from typing import Any

from tpukit.checkpoint import policy
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs import summary
from tpukit.errors import CheckpointError, TpukitError

# From this many epochs, the running averages within each would only add a sawtooth to the curve.
MIN_EPOCHS_FOR_CURVE = 5
_EVENT_STYLES: dict[str, dict[str, Any]] = {
    "saves": {"ymax": 0.06, "colors": "0.4"},
    "interrupts": {"ymax": 1, "colors": "C4", "linestyles": ":", "linewidths": 2},
    "crashes": {"ymax": 1, "colors": "C3"},
    "resumes": {"ymax": 0.2, "colors": "C2", "linewidths": 3},
}


def plot_run(checkpoints: Sequence[Checkpoint]) -> Any:
    """Returns a figure with a subplot for each metric of the run that has `checkpoints`."""
    metric_names = _list_metric_names([checkpoints])
    figure, axes = _create_figure(len(metric_names), 1)
    history = dict(checkpoints[-1].log)
    if history.get("stop") in (["interrupt"], ["pause"]):  # Only a resume records it as an event.
        history["interrupts"] = [*history.get("interrupts", []), checkpoints[-1].step]
    for name, [axis] in zip(metric_names, axes, strict=True):
        _plot_curve(axis, checkpoints, name, "training", "C0")
        _plot_curve(axis, checkpoints, f"val_{name}", "validation", "C1")
        axis.set_ylabel(name, parse_math=False)
        for event, style in _EVENT_STYLES.items():
            if steps := history.get(event):
                axis.vlines(steps, 0, label=event, transform=axis.get_xaxis_transform(), **style)
    _add_legend(figure)
    return figure


def plot_runs(labels: list[str], checkpoints_per_run: list[list[Checkpoint]]) -> Any:
    """Returns a figure that overlays the runs with `labels`, with validation beside training."""
    metric_names = _list_metric_names(checkpoints_per_run)
    has_validation = any(
        key[:4] == "val_" for run in checkpoints_per_run for key in _list_keys(run)
    )
    prefixes = ["", "val_"] if has_validation else [""]
    figure, axes = _create_figure(len(metric_names), len(prefixes))
    keys = [prefix + name for name in metric_names for prefix in prefixes]
    for key, axis in zip(keys, axes.flat, strict=True):
        axis.set_ylabel(key, parse_math=False)
        for index, checkpoints in enumerate(checkpoints_per_run):
            # The default cycle has ten colors.
            line_style = ("-", "--", ":")[index // 10 % 3]
            _plot_curve(axis, checkpoints, key, labels[index], f"C{index}", line_style)
        if not axis.lines:
            axis.set_axis_off()
    _add_legend(figure)
    return figure


def _list_keys(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Returns the keys of all logs that the last of `checkpoints` records."""
    history = checkpoints[-1].log if checkpoints else {}
    return [
        key for _, logs in history.get("epochs", []) + history.get("batches", []) for key in logs
    ]


def _list_metric_names(checkpoints_per_run: Sequence[Sequence[Checkpoint]]) -> list[str]:
    keys = [key for checkpoints in checkpoints_per_run for key in _list_keys(checkpoints)]
    if not keys:
        raise CheckpointError("No metric has been saved, so there is nothing to plot yet.")
    return list(dict.fromkeys(key.removeprefix("val_") for key in keys))


def _create_figure(row_count: int, column_count: int) -> tuple[Any, Any]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise TpukitError("Plotting needs matplotlib: pip install matplotlib") from error
    size = 6 + 2 * column_count, 1 + 2 * row_count
    figure, axes = pyplot.subplots(
        row_count, column_count, sharex=True, squeeze=False, figsize=size, layout="constrained"
    )
    for axis in axes[-1]:
        axis.set_xlabel("step")
        axis.xaxis.get_major_locator().set_params(integer=True)
    pyplot.close(figure)  # Otherwise a notebook would display the figure twice.
    return figure, axes


def _plot_curve(
    axis: Any,
    checkpoints: Sequence[Checkpoint],
    key: str,
    label: str,
    color: str,
    line_style: str = "-",
) -> None:
    """Plots the metric `key` with a dot at each epoch's end, and a star at the best checkpoint."""
    history = checkpoints[-1].log if checkpoints else {}
    epoch_values = {step: logs[key] for step, logs in history.get("epochs", []) if key in logs}
    batches = history.get("batches", []) if len(epoch_values) < MIN_EPOCHS_FOR_CURVE else []
    values = {step: logs[key] for step, logs in batches if key in logs} | epoch_values
    if not (steps := sorted(values)):
        return
    is_epoch_end = [step in epoch_values for step in steps]
    style = {"color": color, "linestyle": line_style, "marker": ".", "markevery": is_epoch_end}
    axis.plot(steps, [values[step] for step in steps], label=label, **style)
    best = policy.find_best_checkpoint(checkpoints)
    if best and summary.get_monitor(best)[0] == key:
        value = summary.get_monitored_value(best)
        axis.plot(best.step, value, "*", color=color, mec="black", ms=13, label="best", zorder=3)


def _add_legend(figure: Any) -> None:
    """Adds one legend for all subplots of `figure`, in which each label stands once."""
    artists = (artist for axis in figure.axes for artist in (*axis.lines, *axis.collections))
    artists_by_label = {artist.get_label(): artist for artist in artists}
    legend = figure.legend(
        artists_by_label.values(), artists_by_label, loc="outside upper center", ncols=4
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
