"""Train an ensemble weather forecast on the CRPS, with its members spread over ranks.

    python examples/weather_ensemble.py                      # a Lorenz-96 system
    python examples/weather_ensemble.py --data t2m.nc        # one variable of a NetCDF file
    torchrun --standalone --nproc-per-node 2 examples/weather_ensemble.py --data t2m.nc
    python examples/weather_ensemble.py --data t2m.nc --forecast-only --members 50

A small convolutional network turns the last day and some noise into the state six hours on, and is
rolled out to 24 hours. The last 168 hours serve only for the test, and the 72 before them for
validation. Scores are weighted by latitude, in the data's units, and go to OUT/metrics.jsonl and
MLflow: `test/crps` is the fair CRPS of the six-hour forecasts. OUT/forecast.nc is the ensemble
for the 24 hours after the data's end, made from the checkpoint.
"""

import argparse
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from weather_data import HISTORY_HOURS, LEAD_HOURS, DataError, Forecasts, Weather, lorenz96, read_netcdf
from weather_forecast import write_netcdf

from camshaft import CheckpointError, Engine, Every, Loader, load_model, predict
from camshaft.ensemble import (
    CRPS,
    RMSE,
    CRPSLoss,
    Forecast,
    RankHistogram,
    RolloutStep,
    SpreadSkill,
    crps,
    latitude_weights,
    member_noise,
)
from camshaft.handlers import (
    Checkpoint,
    ClipGradients,
    EnsembleGather,
    EventBus,
    GradientSync,
    Seed,
    ToDevice,
    Validate,
    WarmupCosine,
)
from camshaft.kit import launch
from camshaft.sinks import ConsoleSink, JsonlSink, MLflowSink, Sink

LEADS = 4
TEST_HOURS, VALID_HOURS, FEWEST_TRAINING_HOURS = 168, 72, 72
TRAIN_MEMBERS, TEST_MEMBERS = 4, 16  # the fair CRPS has the same expectation for any number

#: The history, `[batch, members or 1, times, latitude, longitude]`, and each sample's hour of the day.
Inputs = tuple[Tensor, Tensor]


class NoisyConvolution(nn.Module):
    """Forecasts `[batch, members, latitude, longitude]`. The members differ only by their noise."""

    normal: Tensor
    scale: Tensor

    def __init__(self, weather: Weather, period: range, members: int, width: int = 24) -> None:
        super().__init__()
        values, hours = weather.values[period], weather.hours[period] % 24
        normal = values.mean(0).repeat(24, 1, 1)
        for hour in hours.unique():
            normal[hour] = values[hours == hour].mean(0)
        step = weather.frames(LEAD_HOURS)
        self.register_buffer("normal", normal)  # the mean of each hour of the day
        self.register_buffer("scale", (values[step:] - values[:-step]).std().clamp(min=1e-30))
        self.members = members  # the ensemble's size in eval mode, over all ranks together
        self.sides = "circular" if weather.circles_the_globe else "replicate"
        hints = HISTORY_HOURS // LEAD_HOURS + 2
        self.layers = nn.Sequential(
            nn.Conv2d(hints + 7, width, 3),  # the terrain, two for the hour, four of noise
            nn.GELU(),
            nn.Conv2d(width, width, 3, dilation=2),
            nn.GELU(),
            nn.Conv2d(width, hints + 1, 1),
        )

    def forward(self, inputs: Inputs) -> Tensor:
        history, hour = inputs
        members = own_members(TRAIN_MEMBERS if self.training else self.members)
        history = history.expand(-1, members, -1, -1, -1).flatten(0, 1)
        hour = hour.repeat_interleave(members)

        # The network gets differences and predicts a difference, since raw values such as 280 K are too large.
        now, mean = history[:, -1:], self.normal.mean(0)
        normal_now, normal_next = self.normal[hour, None], self.normal[(hour + LEAD_HOURS) % 24, None]
        terrain = (mean - mean.mean()).expand_as(now)
        hints = torch.cat([history[:, :-1] - now, now - normal_now, normal_next - normal_now], 1)
        angle = (hour * (2 * math.pi / 24)).view(-1, 1, 1, 1).expand_as(now)
        noise = smooth_noise(now, members)
        x = torch.cat([hints / self.scale, terrain / self.scale, angle.sin(), angle.cos(), noise], 1)

        x = F.pad(F.pad(x, (3, 3, 0, 0), self.sides), (0, 0, 3, 3), "replicate")
        gains: Tensor = self.layers(x.contiguous(memory_format=torch.channels_last))
        # The change is a noisy blend of the hints, so both it and its spread grow when the weather is wilder.
        change = (gains[:, 1:] * hints).sum(1, keepdim=True) + gains[:, :1] * self.scale
        return (now + change).reshape(-1, members, *now.shape[2:])


def own_members(members: int) -> int:
    """This rank's share of an ensemble. Every rank must make at least one member."""
    return max(len(range(launch().rank, members, launch().world_size)), 1)


def smooth_noise(like: Tensor, members: int) -> Tensor:
    """Two flat channels and two that vary over eight cells, so that a member looks like weather."""
    count, _, rows, columns = like.shape
    flat, coarse = (
        member_noise((count // members, members, 2, *grid), device=like.device).flatten(0, 1)
        for grid in ((1, 1), (rows // 8 + 1, columns // 8 + 1))
    )
    return torch.cat([flat.expand(-1, -1, rows, columns), F.interpolate(coarse, (rows, columns), mode="bicubic")], 1)


def advance(inputs: Inputs, prediction: Tensor, batch: Any = None, lead: int = 0) -> Inputs:
    """Each member's forecast becomes the newest frame of its own history."""
    history, hour = inputs
    older = history[:, :, 1:].expand(-1, prediction.shape[1], -1, -1, -1)
    return torch.cat([older, prediction[:, :, None]], 2), (hour + LEAD_HOURS) % 24


def split(weather: Weather) -> tuple[range, range, range]:
    """The frames for training, validation and the test."""
    end = len(weather.values)
    test = end - weather.frames(TEST_HOURS)
    valid = test - weather.frames(VALID_HOURS)
    if valid < weather.frames(FEWEST_TRAINING_HOURS):
        needed = TEST_HOURS + VALID_HOURS + FEWEST_TRAINING_HOURS
        raise DataError(f"The data is too short: use at least {needed} hours, and better a month.")
    return range(valid), range(valid, test), range(test, end)


def baselines(weather: Weather, test: range, weights: Tensor) -> dict[str, float]:
    """The forecasts to beat. The CRPS of a single member is its mean absolute error."""
    values, day = weather.values, weather.frames(24)
    times = torch.tensor(test)

    def score(ensemble: Tensor) -> float:
        return float(crps(ensemble, values[times], alpha=float(ensemble.shape[1] > 1), weights=weights))

    # Climatology's members are the same hour on each day before the test, up to four weeks of them.
    days = torch.arange(1, min(test.start // day, 28) + 1)
    same_hour = test.start + (times[:, None] - test.start) % day - day * days
    return {
        "test/persistence": score(values[times - weather.frames(LEAD_HOURS), None]),
        "test/same_hour_yesterday": score(values[times - day, None]),
        "test/climatology": score(values[same_hour]),
    }


def roll_out(model: NoisyConvolution, inputs: Inputs, seed: int) -> Tensor:
    """One forecast with all ranks' members, `[leads, members, latitude, longitude]`."""
    handlers = [Seed(seed), ToDevice("auto"), EnsembleGather()]
    return predict(model, Loader([(inputs,)], 1), forward=Forecast(LEADS, advance=advance), handlers=handlers)[0]


def forecast_from_checkpoint(args: argparse.Namespace, weather: Weather) -> None:
    model = NoisyConvolution(weather, range(len(weather.values)), args.members)
    load_model(model, args.out / "checkpoints")  # also loads the buffers `normal` and `scale`
    members = roll_out(model, weather.latest_inputs(), args.seed)
    if launch().rank != 0:
        return
    if find_spec("xarray") and find_spec("netCDF4"):
        write_netcdf(args.out / "forecast.nc", weather, members)
        print(f"The forecast, with {members.shape[1]} members, is in {args.out / 'forecast.nc'}")
    else:
        print('No NetCDF file, since xarray or netCDF4 is missing. In a clone of camshaft: pip install ".[weather]"')


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="a NetCDF file, 1 to 6 hours a frame (default: Lorenz-96)")
    parser.add_argument("--variable", help="the file's variable, if it has several")
    parser.add_argument("--out", type=Path, default=Path("runs/weather"), help="the folder for all output")
    parser.add_argument("--steps", type=int, default=300, help="updates to train for")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--members", type=int, default=32, help="the number of members in OUT/forecast.nc")
    parser.add_argument("--forecast-only", action="store_true", help="use the checkpoint in OUT, and do not train")
    parser.add_argument("--no-mlflow", action="store_true", help="write only to OUT and the terminal")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.members < 1 or args.seed < 0:
        parser.error("--steps and --members must be at least 1, and --seed at least 0")
    if args.variable and not args.data:
        parser.error("--variable needs --data")
    return args


def train_and_test(args: argparse.Namespace, weather: Weather) -> None:
    train, valid, test = split(weather)
    weights = latitude_weights(weather.latitudes)
    metrics = {"crps": CRPS(weights=weights), "spread_skill": SpreadSkill(weights=weights)}

    torch.manual_seed(args.seed)
    model = NoisyConvolution(weather, train, TEST_MEMBERS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.05)
    sinks: list[Sink] = [ConsoleSink(min_seconds=5), JsonlSink(args.out / "metrics.jsonl")]
    if not args.no_mlflow:
        sinks.append(MLflowSink(experiment="weather", params=vars(args)))
    bus = EventBus(*sinks)

    engine = Engine(RolloutStep(model, optimizer, CRPSLoss(alpha=0.95, weights=weights), advance=advance))
    engine.attach(
        Seed(args.seed),
        ToDevice("auto"),
        EnsembleGather(),
        GradientSync(),
        ClipGradients(1.0),
        WarmupCosine(),
        Validate(Loader(Forecasts(weather, valid, LEADS), 4), when=Every(steps=100), metrics=metrics),
        Checkpoint(args.out / "checkpoints", when=Every(steps=100), keep_last=1, resume=False),
        bus,
    )
    # Scaling the weather suits a short record of a real one, but would break Lorenz's equations.
    samples = Forecasts(weather, train, LEADS, jitter=0.5 if args.data else 0)
    engine.run(Loader(samples, 8, shuffle=True, seed=args.seed), max_steps=args.steps)

    metrics |= {"rmse": RMSE(weights=weights), "ranks": RankHistogram(weights=weights)}
    six_hours, whole_days = Forecasts(weather, test, 1), Forecasts(weather, test, LEADS)
    scores = Validate(Loader(six_hours, 4), metrics=metrics, prefix="test").run(engine)
    rollout = Validate(Loader(whole_days, 4), metrics=metrics, prefix="rollout").run(engine)
    inputs, observed = whole_days[len(whole_days) - 1]
    last_forecast = roll_out(model, inputs, args.seed)
    if engine.state.layout.rank != 0:
        return
    results = {f"test/{name}": scores[f"test/{name}"] for name in ("crps", "spread_skill", "rmse")}
    results |= baselines(weather, test, weights)
    by_lead = {lead * LEAD_HOURS: rollout[f"rollout/lead_{lead}/crps"] for lead in range(1, LEADS + 1)}
    results |= {f"rollout/crps_{hours}h": score for hours, score in by_lead.items()}
    if find_spec("matplotlib"):
        import weather_plots

        results["forecast"] = weather_plots.forecast(weather, last_forecast, observed)
        results["rank_histogram"] = weather_plots.rank_histogram(scores["test/ranks"])
        results["score_by_lead"] = weather_plots.score_by_lead(weather, by_lead, results)
    else:
        print('No figures, since matplotlib is missing. In a clone of camshaft: pip install ".[weather]"')
    bus.publish("test", results)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    weather = read_netcdf(args.data, args.variable) if args.data else lorenz96()
    if not args.forecast_only:
        train_and_test(args, weather)
    elif len(weather.values) <= weather.frames(HISTORY_HOURS):
        raise DataError(f"The data is too short: a forecast needs more than {HISTORY_HOURS} hours.")
    forecast_from_checkpoint(args, weather)


if __name__ == "__main__":
    try:
        main()
    except (DataError, CheckpointError) as error:
        raise SystemExit(f"error: {error}") from None
