"""AutoTrainer. It only composes public handlers."""
