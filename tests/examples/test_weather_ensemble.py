import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scoringrules
import torch

from tests.distributed.harness import environment

xarray = pytest.importorskip("xarray")

EXAMPLES = Path(__file__).parents[2] / "examples"
LATITUDES, HOURS = [20.0, 50.0, 80.0], 360


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("weather_ensemble")


def dataset():
    """A daily cycle with noise, near 280 K."""
    cycle = 3 * np.sin(2 * np.pi * np.arange(HOURS) / 24)[:, None, None]
    values = 280 + cycle + np.random.default_rng(0).normal(0, 0.5, (HOURS, 3, 4)) * [[1], [1], [3]]
    times = np.datetime64("2020-01-01T03", "ns") + np.arange(HOURS) * np.timedelta64(1, "h")
    return xarray.Dataset(
        {"t2m": (("time", "lat", "lon"), values, {"units": "K", "long_name": r"heat in $\oops$"})},
        {"time": times, "lat": LATITUDES, "lon": [-1.0, 0.0, 1.0, 2.0]},
    )


def save(data, name="data.nc", **options):
    data.to_netcdf(name, **options)
    return Path(name)


def reported(folder, topic):
    lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k != "time"} for line in lines if line["topic"] == topic]


def written_forecast(folder):
    return xarray.load_dataset(Path(folder) / "forecast.nc", decode_timedelta=False).forecast


@pytest.fixture
def no_figures(example, monkeypatch):
    monkeypatch.setattr(example, "find_spec", lambda name: None)


PACKED = {"t2m": {"dtype": "int16", "scale_factor": 0.001, "add_offset": 280.0, "_FillValue": -32767}}
LAYOUTS = {
    "netcdf4": lambda d: save(d, format="NETCDF4"),
    "classic and packed": lambda d: save(d, format="NETCDF3_CLASSIC", encoding=PACKED),
    "long names": lambda d: save(d.rename(time="valid_time", lat="latitude", lon="longitude")),
    "backwards": lambda d: save(d.isel({axis: slice(None, None, -1) for axis in d.dims})),
    "transposed, with one level": lambda d: save(d.expand_dims(level=[850]).transpose("lon", "level", ...)),
    "over the meridian": lambda d: save(d.assign_coords(lon=d.lon % 360)),
    "model calendar": lambda d: save(d.convert_calendar("noleap")),
    "bounds": lambda d: save(d.assign(lat_bounds=(("lat", "ends"), np.zeros((3, 2))))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_the_same(example, layout):
    weather = example.read_netcdf(LAYOUTS[layout](dataset()))
    np.testing.assert_allclose(weather.values, dataset().t2m, rtol=0, atol=6e-4)
    assert weather.latitudes.tolist() == LATITUDES and weather.longitudes.diff().tolist() == [1, 1, 1]
    assert weather.hours.tolist() == list(range(3, HOURS + 3)) and weather.units == "K"
    example.write_netcdf(Path("forecast.nc"), weather, torch.zeros(4, 2, 3, 4))
    with xarray.open_dataset("forecast.nc", decode_timedelta=False) as written:
        assert written.time.dt.strftime("%d %H").values.tolist() == ["16 08", "16 14", "16 20", "17 02"]
        assert written.time.dt.calendar == ("noleap" if layout == "model calendar" else "proleptic_gregorian")


MISTAKES = {
    r"\['t2m', 'sst'\].*--variable": lambda d: d.assign(sst=d.t2m),
    r"gap.*T07.*followed by.*T09": lambda d: d.drop_isel(time=5),
    "Resample": lambda d: d.isel(time=slice(None, None, 12)),
    "latitude or lat": lambda d: d.rename(lat="y"),
    "further axes": lambda d: d.expand_dims(level=[500, 850]),
    "missing values": lambda d: d.where(d.lat < 80),
    "bare numbers": lambda d: d.assign_coords(time=np.arange(HOURS)),
    "too short": lambda d: d.isel(time=slice(300)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_unusable_data_is_explained(example, message):
    with pytest.raises(example.DataError, match=message):
        example.main(["--data", str(save(MISTAKES[message](dataset()))), "--no-mlflow"])


def test_choosing_a_variable_and_a_file(example):
    path = save(dataset().assign(sst=dataset().t2m * 0))
    assert not example.read_netcdf(path, "sst").values.any()
    with pytest.raises(example.DataError, match="Choose from"):
        example.read_netcdf(path, "wind")
    with pytest.raises(example.DataError, match="cannot be read"):
        example.read_netcdf(Path("absent.nc"))


@pytest.mark.parametrize("spacing", [1, 6])
def test_samples_keep_to_their_period(example, spacing):
    hours = torch.arange(0, HOURS, spacing)
    weather = example.Weather(hours.float()[:, None, None], hours, torch.zeros(1), torch.zeros(1), "", "")
    train, valid, test = example.split(weather)
    for period, leads, first, last in (train, 4, 30, 120), (valid, 4, 120, 192), (test, 1, 192, 360):
        targets = torch.stack([target for _, target in example.Forecasts(weather, period, leads)])
        assert targets.unique().tolist() == list(range(first, last, spacing))
    (history, hour), targets = example.Forecasts(weather, test, 4)[0]
    assert history.flatten().tolist() == [162, 168, 174, 180, 186] and hour == 186 % 24
    assert targets.flatten().tolist() == [192, 198, 204, 210]
    history, hour = weather.latest_inputs()
    assert (history.flatten() + spacing).tolist() == [336, 342, 348, 354, 360] and hour == 24 - spacing


def test_lorenz96_follows_its_equations(example):
    x = example.lorenz96(hours=50, noise=0).values[:, 0].double().numpy()
    slopes = [(x[:, (i + 1) % 40] - x[:, i - 2]) * x[:, i - 1] - x[:, i] + 8 for i in range(40)]
    np.testing.assert_allclose((x[2:] - x[:-2]) / (2 * 0.05 / 6), np.transpose(slopes)[1:-1], atol=0.5)
    assert x.std() > 3


def test_it_learns_a_file_and_reports_true_baselines(example):
    example.main(["--data", str(save(dataset())), "--steps", "40", "--no-mlflow", "--out", "out"])
    (result,) = reported("out", "test")
    values = dataset().t2m.values
    weights = np.broadcast_to(np.cos(np.radians(LATITUDES))[:, None], (168, 3, 4))
    days = values[:-168].reshape(-1, 24, 3, 4)[:, np.arange(168) % 24]
    errors = {
        "persistence": abs(values[-168:] - values[-174:-6]),
        "same_hour_yesterday": abs(values[-168:] - values[-192:-24]),
        "climatology": scoringrules.crps_ensemble(values[-168:], days, 0, estimator="fair", backend="numpy"),
    }
    for name, error in errors.items():
        assert result[f"test/{name}"] == pytest.approx(np.average(error, weights=weights), rel=1e-4)
    # No forecast can beat the noise's own CRPS, which is 0.33.
    assert 0.3 < result["test/crps"] < result["test/same_hour_yesterday"]
    assert len(list(Path("out").rglob("*.png"))) == 3

    forecast = written_forecast("out")
    assert forecast.sizes == {"time": 4, "member": 32, "latitude": 3, "longitude": 4} and forecast.units == "K"
    cycle = 280 + 3 * np.sin(2 * np.pi * (HOURS - 1 + np.array([6, 12, 18, 24])) / 24)
    np.testing.assert_allclose(forecast.mean(["member", "latitude", "longitude"]), cycle, atol=1)
    assert forecast.std("member").min() > 0.05
    example.main(["--data", "data.nc", "--forecast-only", "--members", "40", "--out", "out"])
    np.testing.assert_allclose(written_forecast("out")[:, :32], forecast, rtol=0, atol=1e-3)
    assert len(reported("out", "test")) == 1
    with pytest.raises(example.CheckpointError, match="does not exist"):
        example.main(["--data", "data.nc", "--forecast-only", "--out", "elsewhere"])


def test_the_last_168_hours_serve_only_the_test(example, no_figures, monkeypatch):
    monkeypatch.setattr(example, "TEST_MEMBERS", 2)
    changed = dataset()
    changed.t2m[-168:] *= 2
    for name, data in ("a", dataset()), ("b", changed):
        example.main(["--data", str(save(data, f"{name}.nc")), "--steps", "12", "--no-mlflow", "--out", name])
    for topic in "training_step", "validation":
        assert reported("a", topic) == reported("b", topic) != []
    assert reported("a", "test") != reported("b", "test")


def test_lorenz96_on_two_ranks_under_torchrun_reaches_mlflow(example):
    from mlflow import MlflowClient

    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run(
        [*launcher, EXAMPLES / "weather_ensemble.py", "--steps", "2"], check=True, timeout=200, env=environment()
    )
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    (run,) = client.search_runs([client.get_experiment_by_name("weather").experiment_id])
    assert run.data.metrics["test/crps"] == reported("runs/weather", "test")[0]["test/crps"]
    images = " ".join(str(path) for path in Path(run.info.artifact_uri.removeprefix("file://")).rglob("*.png"))
    assert all(name in images for name in ("forecast", "rank_histogram", "score_by_lead"))
    on_two_ranks = written_forecast("runs/weather")
    example.main(["--forecast-only"])
    np.testing.assert_allclose(written_forecast("runs/weather"), on_two_ranks, rtol=0, atol=1e-4)
