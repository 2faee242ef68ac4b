"""Getting a spool to MLflow.

The training process uses `spool`, `destination` and `process`. The rest runs in the sender, a child
process that starts in `launch` and is the only one to import mlflow. Nothing here may import torch.
"""
