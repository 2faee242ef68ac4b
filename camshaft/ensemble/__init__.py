"""Scores, gathering and rollouts for ensemble forecasts."""

from camshaft.ensemble.gather import Gather, gather_tensor
from camshaft.ensemble.metrics import CRPS, MAE, RMSE, AnomalyCorrelation, RankHistogram, SpreadSkill
from camshaft.ensemble.noise import member_noise
from camshaft.ensemble.rollout import Forecast, RolloutStep
from camshaft.ensemble.scores import CRPSLoss, crps, latitude_weights

__all__ = [
    "CRPS",
    "MAE",
    "RMSE",
    "AnomalyCorrelation",
    "CRPSLoss",
    "Forecast",
    "Gather",
    "RankHistogram",
    "RolloutStep",
    "SpreadSkill",
    "crps",
    "gather_tensor",
    "latitude_weights",
    "member_noise",
]
