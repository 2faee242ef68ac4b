"""The weather example's product: an ensemble forecast as a NetCDF file."""

from pathlib import Path
from typing import Any

from torch import Tensor
from weather_data import LEAD_HOURS, Weather


def write_netcdf(path: Path, weather: Weather, forecast: Tensor) -> None:
    """Write `[leads, members, latitude, longitude]`, a forecast that starts at the record's last frame."""
    import xarray

    leads, members = forecast.shape[:2]
    hours = [LEAD_HOURS * lead for lead in range(1, leads + 1)]
    start = {"units": f"hours since {weather.last_time}", "calendar": weather.calendar}
    coordinates: dict[str, Any] = {
        "time": ("time", hours, {"standard_name": "time", **start}),
        "forecast_period": ("time", hours, {"standard_name": "forecast_period", "units": "hours"}),
        "forecast_reference_time": ((), 0, {"standard_name": "forecast_reference_time", **start}),
        "member": ("member", list(range(members)), {"standard_name": "realization"}),
        "latitude": ("latitude", weather.latitudes.numpy(), {"units": "degrees_north"}),
        "longitude": ("longitude", weather.longitudes.numpy(), {"units": "degrees_east"}),
    }
    axes, about = ("time", "member", "latitude", "longitude"), {"long_name": weather.name, "units": weather.units}
    dataset = xarray.Dataset({"forecast": (axes, forecast.numpy(), about)}, coordinates)
    draft = path.resolve().with_name(f".partial.{path.name}")  # so that a reader never finds half a file
    dataset.to_netcdf(draft, engine="netcdf4")
    draft.replace(path)
