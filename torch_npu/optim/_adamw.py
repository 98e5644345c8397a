"""AdamW that updates each group of parameters with one operator."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT, StateDict


class NpuFusedAdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` with `fused=True`. Each can load the other's state."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, fused=True)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads the state of any AdamW, and stays fused."""
        # The saved groups replace ours, and also decide which device the step counts go to.
        fused: dict[str, Any] = {"fused": True, "foreach": None}
        groups = [group | fused for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "param_groups": groups})

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """`torch.nn.utils.clip_grad_norm_` over all the parameters. Returns the norm before it."""
        parameters = [each for group in self.param_groups for each in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
