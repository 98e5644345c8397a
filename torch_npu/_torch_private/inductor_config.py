"""Inductor's settings, which PyTorch loads long before the compiler."""

from torch._inductor import config
from torch.utils._config_module import Config, _ConfigEntry
