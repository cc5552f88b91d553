"""The kernel checks of `agentrl doctor`, as a program: a wrong kernel may abort its process."""

import json
import sys

import torch

from agentrl.config.training import TrainerConfig
from agentrl.model.devices.backend import claim_device
from agentrl.model.kernels.check import check_kernels
from agentrl.model.kernels.selection import kernels_for
from agentrl.preflight.doctor.probe import tell


def _main() -> None:
    kind, heads, needs, settings = json.loads(sys.argv[1])
    trainer = TrainerConfig.model_validate(settings)
    bf16 = trainer.uses_bf16(kind)
    kernels = kernels_for(kind, bf16, trainer.kernels)
    dtype = torch.bfloat16 if bf16 else torch.float32
    for kernel, is_right, detail in check_kernels(
        kernels, claim_device(kind), dtype, heads, trainer.share_prefixes, needs
    ):
        advice = "" if is_right else f". trainer.kernels.{kernel}=false goes without it."
        tell(passed=is_right, text=f"{kernel} in {'bf16' if bf16 else 'fp32'}: {detail}{advice}")


if __name__ == "__main__":
    _main()
