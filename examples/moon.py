"""MOON (Li, He and Song, CVPR 2021): strategy=examples.moon:Moon local=examples.moon:Contrast

A row's representation, the input of the last linear layer, is drawn towards that of the global
model and away from that of the client's previous one. Without a previous model, as under FedAvg,
the rule is plain SGD. So one sweep can compare the two.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen_flwr import Algorithm, Array, Job, LocalRule, Update


class Moon(Algorithm):
    def finish(self, job: Job, trained: Array) -> Update:
        return Update(trained, state={"previous": trained})


@dataclass
class Contrast(LocalRule):
    contrast: float = 1.0
    temperature: float = 0.5

    def begin(self, module: nn.Module, job: Job) -> None:
        like = next(module.parameters())
        models = [job.start, job.state["previous"]] if "previous" in job.state else []
        self.others = [
            {name: like.new_tensor(array) for name, array in job.layout.named(flat).items()}
            for flat in models
        ]

    def objective(self, module: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        seen: list[Tensor] = []
        head = [layer for layer in module.modules() if isinstance(layer, nn.Linear)][-1]
        with head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            loss = self.loss(module(inputs), labels)
            with torch.no_grad():
                for other in self.others:  # on copies of the statistics, which must not move
                    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
                    torch.func.functional_call(module, other | buffers, (inputs,))
        if not self.others:
            return loss
        alike = torch.stack([functional.cosine_similarity(seen[0], z) for z in seen[1:]], dim=1)
        return loss - self.contrast * (alike / self.temperature).log_softmax(1)[:, 0].mean()
