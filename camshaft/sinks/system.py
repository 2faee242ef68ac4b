"""The machine's load, under the names that MLflow's "System metrics" tab looks for."""

import os
import sys
from contextlib import suppress
from typing import Any

from camshaft.common.notices import notify
from camshaft.common.options import import_extra


class SystemMonitor:
    def __init__(self) -> None:
        self._psutil = import_extra("psutil", "system")
        self._psutil.cpu_percent()  # each call measures since the last
        self._network = self._psutil.net_io_counters()
        self._nvml: Any = None
        self._tried_nvml = False

    def sample(self) -> dict[str, float]:
        memory = self._psutil.virtual_memory()
        values = {
            "cpu_utilization_percentage": self._psutil.cpu_percent(),
            "system_memory_usage_megabytes": memory.used / 1e6,
            "system_memory_usage_percentage": 100 * memory.used / memory.total,
        }
        disk = self._psutil.disk_usage(os.sep)
        values["disk_usage_percentage"] = disk.percent
        values["disk_usage_megabytes"] = disk.used / 1e6
        values["disk_available_megabytes"] = disk.free / 1e6
        network = self._psutil.net_io_counters()
        if network and self._network:
            values["network_receive_megabytes"] = (network.bytes_recv - self._network.bytes_recv) / 1e6
            values["network_transmit_megabytes"] = (network.bytes_sent - self._network.bytes_sent) / 1e6
        return {f"system/{name}": value for name, value in (values | self._sample_gpus()).items()}

    def _sample_gpus(self) -> dict[str, float]:
        torch = sys.modules.get("torch")
        if not self._tried_nvml and torch is not None and torch.cuda.is_initialized():
            self._tried_nvml = True
            try:
                import pynvml

                pynvml.nvmlInit()
                self._nvml = pynvml
            except Exception as error:
                notify(f"MLflow gets no GPU metrics ({error}). They need: pip install nvidia-ml-py")
        nvml, values = self._nvml, {}
        for i in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            # Some devices, such as MIG slices, do not answer every question.
            with suppress(nvml.NVMLError):
                device = nvml.nvmlDeviceGetHandleByIndex(i)
                memory = nvml.nvmlDeviceGetMemoryInfo(device)
                values[f"gpu_{i}_memory_usage_megabytes"] = memory.used / 1e6
                values[f"gpu_{i}_memory_usage_percentage"] = 100 * memory.used / memory.total
                values[f"gpu_{i}_utilization_percentage"] = nvml.nvmlDeviceGetUtilizationRates(device).gpu
                values[f"gpu_{i}_power_usage_watts"] = nvml.nvmlDeviceGetPowerUsage(device) / 1000
        return values
