"""The weather example's figures."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor
from weather_data import LEAD_HOURS, Weather

BLUE, GREY = "#2166ac", "#555555"


def _label(text: str, weather: Weather) -> str:
    label = f"{text} ({weather.units})" if weather.units else text
    return label.replace("$", r"\$")  # or matplotlib would read the file's text as a formula


def forecast(weather: Weather, members: Tensor, observed: Tensor) -> Figure:
    """One rollout, `[leads, members, latitude, longitude]`, beside what happened. Each row is a lead."""
    ring = len(weather.latitudes) == 1
    figure = Figure(figsize=(9 if ring else 10, 2.5 * len(members)), layout="constrained")
    figure.suptitle(_label(f"The last forecast of the test: {weather.name}", weather))
    (_lines if ring else _maps)(figure, weather, members, observed)
    return figure


def _maps(figure: Figure, weather: Weather, members: Tensor, observed: Tensor) -> None:
    rows = figure.subplots(len(members), 4, sharex=True, sharey=True, squeeze=False)
    spread = members.std(1, correction=int(members.shape[1] > 1))
    shown = torch.stack([observed, members.mean(1)])
    value_scale = {"cmap": "inferno", "vmin": float(shown.min()), "vmax": float(shown.max())}
    spread_scale = {"cmap": "Blues", "vmin": 0.0, "vmax": float(spread.max())}
    columns = {
        "observed": (observed, value_scale),
        "one member": (members[:, 0], value_scale),
        "ensemble mean": (members.mean(1), value_scale),
        "spread": (spread, spread_scale),
    }
    meshes, grid = {}, (weather.longitudes.numpy(), weather.latitudes.numpy())
    for lead, row in enumerate(rows):
        row[0].set_ylabel(f"+{(lead + 1) * LEAD_HOURS} h\nlatitude")
        for axes, (title, (fields, scale)) in zip(row, columns.items(), strict=True):
            meshes[title] = axes.pcolormesh(*grid, fields[lead].numpy(), **scale)
            axes.set_aspect(1 / max(math.cos(math.radians(weather.latitudes.mean())), 0.2))
            axes.set(title=title if lead == 0 else "", xlabel="longitude" if lead == len(rows) - 1 else "")
    below: dict[str, Any] = {"location": "bottom", "fraction": 0.03, "pad": 0.02}
    label = _label(weather.name, weather)
    figure.colorbar(meshes["observed"], ax=rows[:, :3], label=label, extend="both", aspect=45, **below)
    label = _label("standard deviation", weather)
    figure.colorbar(meshes["spread"], ax=rows[:, 3], label=label, aspect=15, **below)


def _lines(figure: Figure, weather: Weather, members: Tensor, observed: Tensor) -> None:
    rows = figure.subplots(len(members), sharex=True, sharey=True)
    sites = weather.longitudes.numpy()
    for lead, axes in enumerate(rows):
        lines = axes.plot(sites, members[lead, :, 0].T.numpy(), color=BLUE, alpha=0.3, linewidth=1)
        (truth,) = axes.plot(sites, observed[lead, 0].numpy(), "o", color="black", markersize=3)
        axes.set_ylabel(f"+{(lead + 1) * LEAD_HOURS} h")
    rows[-1].set_xlabel("longitude")
    figure.legend([lines[0], truth], ["members", "observed"], loc="outside lower center", ncols=2)


def rank_histogram(frequencies: Tensor) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(frequencies)), frequencies.tolist(), color=BLUE)
    axes.axhline(1 / len(frequencies), color=GREY, linestyle="--", label="calibrated")
    axes.set(title="Rank histogram, six hours ahead", xlabel="members below the observation", ylabel="frequency")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def score_by_lead(weather: Weather, by_lead: Mapping[int, float], results: Mapping[str, Any]) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    hours = list(by_lead)
    axes.plot(hours, list(by_lead.values()), "o-", color=BLUE, label="ensemble")
    # These two forecasts are the same at every lead up to a day.
    axes.axhline(results["test/climatology"], color=GREY, linestyle="--", label="climatology")
    axes.axhline(results["test/same_hour_yesterday"], color=GREY, linestyle=":", label="same hour yesterday")
    axes.plot(hours[0], results["test/persistence"], "s", color=GREY, label="persistence")
    axes.set(title="Score by lead time (lower is better)", xlabel="hours ahead", xticks=hours)
    axes.set(ylabel=_label("fair CRPS", weather), ylim=(0, 1.05 * axes.get_ylim()[1]))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure
