"""The weather example's data: one gridded variable from a NetCDF file, or a Lorenz-96 system."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

LEAD_HOURS = 6
HISTORY_HOURS = 24


class DataError(ValueError):
    """The data cannot be used as it is."""


@dataclass(frozen=True)
class Weather:
    """Evenly spaced frames `[time, latitude, longitude]`, from south to north and from west to east."""

    values: Tensor
    hours: Tensor  # of each frame, from a midnight
    latitudes: Tensor
    longitudes: Tensor
    name: str
    units: str
    last_time: str = "2000-01-01 00:00:00"  # of the last frame
    calendar: str = "proleptic_gregorian"

    def frames(self, hours: int) -> int:
        return hours // int(self.hours[1] - self.hours[0])

    def latest_inputs(self) -> tuple[Tensor, Tensor]:
        """The history and the hour of a forecast from the last frame on, for which there are no targets."""
        return self.values[None, -1 - self.frames(HISTORY_HOURS) :: self.frames(LEAD_HOURS)], self.hours[-1] % 24

    @property
    def circles_the_globe(self) -> bool:
        span, count = float(self.longitudes[-1] - self.longitudes[0]), len(self.longitudes)
        return count > 1 and abs(span * count / (count - 1) - 360) < 0.01


class Forecasts(Dataset[tuple[tuple[Tensor, Tensor], Tensor]]):
    """Every forecast of `leads` six-hour steps whose targets all lie among the frames `period`.

    A sample is `((history, hour), targets)`. The history holds the last day, every six hours, with
    an axis of one member in front. `jitter` scales a sample's departures from the period's mean by
    a random factor, so that a few weeks show both calmer and wilder weather.
    """

    def __init__(self, weather: Weather, period: range, leads: int, jitter: float = 0) -> None:
        self.weather, self.leads, self.jitter = weather, leads, jitter
        self.step, self.past = weather.frames(LEAD_HOURS), weather.frames(HISTORY_HOURS)
        self.starts = range(max(period.start - self.step, self.past), period.stop - leads * self.step)
        self.mean = weather.values[period.start : period.stop].mean(0)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[tuple[Tensor, Tensor], Tensor]:
        now = self.starts[index]
        frames = self.weather.values[now - self.past : now + self.leads * self.step + 1 : self.step]
        if self.jitter:
            frames = self.mean + (frames - self.mean) * (self.jitter * torch.randn(())).exp()
        return (frames[None, : -self.leads], self.weather.hours[now] % 24), frames[-self.leads :]


def lorenz96(hours: int = 4000, sites: int = 40, forcing: float = 8.0, noise: float = 0.3) -> Weather:
    """Lorenz's chaotic ring of weather around the equator, observed hourly with some noise."""

    def slope(x: Any) -> Any:
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + forcing

    rng = np.random.default_rng(0)
    dt, spin_up = 0.05 / 6, 1000  # by convention, 0.05 units of time are six hours
    x, states = forcing + rng.standard_normal(sites), []
    for _ in range(spin_up + hours):  # Runge-Kutta, fourth order
        k1 = slope(x)
        k2 = slope(x + dt / 2 * k1)
        k3 = slope(x + dt / 2 * k2)
        k4 = slope(x + dt * k3)
        x = x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        states.append(x)
    observed = np.stack(states[spin_up:]) + noise * rng.standard_normal((hours, sites))
    values = torch.from_numpy(observed).float()[:, None]
    return Weather(values, torch.arange(hours), torch.zeros(1), torch.arange(sites) * 360 / sites, "Lorenz-96", "")


def read_netcdf(path: Path, variable: str | None = None) -> Weather:
    """Read a classic or NetCDF-4 file. xarray unpacks scaled integers and decodes the times."""
    try:
        import netCDF4  # noqa: F401
        import xarray
    except ImportError as error:
        raise DataError(f'{error.name} is missing. In a clone of camshaft, run: pip install ".[weather]"') from error
    try:
        # An absolute path, so that the library never takes the name for a URL.
        dataset = xarray.open_dataset(path.resolve(), engine="netcdf4", decode_timedelta=False)
    except (OSError, ValueError) as error:
        raise DataError(f"{str(path)!r} cannot be read as NetCDF: {error}") from error
    with dataset:
        axes = [_axis(dataset, *names) for names in _AXES]
        field = dataset[_choose_variable(dataset, axes, variable)]
        others = {axis: size for axis, size in field.sizes.items() if axis not in axes}
        if any(size > 1 for size in others.values()):
            raise DataError(f"{field.name!r} has further axes, {others}. Save a file with one level or member.")
        field = field.squeeze(list(others)).transpose(*axes).sortby(axes[:2]).load()
    values = torch.from_numpy(field.values.astype(np.float32))
    if missing := int((~values.isfinite()).sum()):
        raise DataError(f"{field.name!r} has {missing} missing values. Fill them, or cut out a region with none.")
    latitudes, longitudes = (field[axis].values.astype(np.float64) for axis in axes[1:])
    if np.abs(latitudes).max() > 90:
        raise DataError(f"{axes[1]!r} must be in degrees from -90 to 90.")
    longitudes = np.unwrap(longitudes, period=360)  # a region may run 358, 359, 0, 1
    eastward, times = np.argsort(longitudes), field[axes[0]]
    return Weather(
        values[..., eastward],
        _hours(times.values),
        torch.from_numpy(latitudes),
        torch.from_numpy(longitudes[eastward]),
        str(field.attrs.get("long_name", field.name)),
        str(field.attrs.get("units", "")),
        str(times[-1].dt.strftime("%Y-%m-%d %H:%M:%S").item()),
        times.dt.calendar,
    )


_AXES = (("valid_time", "time"), ("latitude", "lat"), ("longitude", "lon"))


def _axis(dataset: Any, *names: str) -> str:
    for name in names:
        if name in dataset.dims and name in dataset.coords:
            return name
    raise DataError(
        f"The file needs an axis named {' or '.join(names)}, with coordinates, but its axes are "
        f"{list(dataset.dims)}. Rename the axis, or regrid to latitude and longitude."
    )


def _choose_variable(dataset: Any, axes: list[str], variable: str | None) -> str:
    gridded = [str(name) for name, field in dataset.data_vars.items() if set(axes) <= set(field.dims)]
    if not gridded:
        raise DataError(f"No variable of the file has all the axes {axes}.")
    if variable is None and len(gridded) > 1:
        raise DataError(f"The file has several variables, {gridded}. Choose one with --variable.")
    if variable is not None and variable not in gridded:
        raise DataError(f"The file has no gridded variable {variable!r}. Choose from {gridded}.")
    return variable or gridded[0]


def _hours(times: Any) -> Tensor:
    """Hours since the first day's midnight, once the times are known to be evenly spaced."""
    if len(times) < 2:
        raise DataError("The file holds a single time. Use one that covers a few weeks.")
    if times.dtype.kind == "M":
        exact = (times - times[0].astype("datetime64[D]")) / np.timedelta64(1, "h")
    elif hasattr(times[0], "hour"):  # a model's calendar, such as one with no leap years
        exact = np.array([(time - times[0]).total_seconds() / 3600 + times[0].hour for time in times])
    else:
        raise DataError('The times are bare numbers. Give them units, such as "hours since 2019-03-01".')
    gaps = np.diff(exact).round(2)
    spacing = float(np.median(gaps))
    if len(uneven := np.flatnonzero(gaps != spacing)):
        raise DataError(
            f"The times have a gap or a repeat: {times[uneven[0]]} is followed by {times[uneven[0] + 1]}, "
            f"but most are {spacing:g} hours apart. Fill the gap, or cut out an unbroken period."
        )
    if spacing not in (1, 2, 3, LEAD_HOURS):
        raise DataError(f"The times are {spacing:g} hours apart. Resample them to 1, 2, 3 or 6 hours.")
    return int(exact[0].round(2)) + int(spacing) * torch.arange(len(times))
