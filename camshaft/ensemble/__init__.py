"""Scores, gathering and rollouts for ensemble forecasts."""

from camshaft.ensemble.gather import Gather, gather_tensor
from camshaft.ensemble.metrics import CRPS, MAE, RMSE, AnomalyCorrelation, RankHistogram, SpreadSkill
from camshaft.ensemble.rollout import RolloutStep
from camshaft.ensemble.scores import CRPSLoss, crps, latitude_weights

__all__ = [
    "CRPS",
    "MAE",
    "RMSE",
    "AnomalyCorrelation",
    "CRPSLoss",
    "Gather",
    "RankHistogram",
    "RolloutStep",
    "SpreadSkill",
    "crps",
    "gather_tensor",
    "latitude_weights",
]
