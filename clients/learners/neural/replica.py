"""One copy of a network, which loads a flat model, takes steps, and gives a flat model back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from clients.learners.neural.frozen import freeze_statistics, frozen_tensors
from clients.learners.neural.inputs import Inputs
from clients.learners.neural.local import LocalRule, local_rule
from clients.protocol.arrays import Array
from clients.protocol.job import Job
from clients.protocol.model import Layout, Task, TensorInfo, Training
from clients.protocol.plugins import overrides

CPU = torch.device("cpu")


def new_module(build: Callable[[], nn.Module], task: Task, seed: int) -> nn.Module:
    """Return a module on the CPU, with the weights that a seed gives."""
    torch.default_generator.manual_seed(seed)
    module = build()
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        inputs = Inputs(task, CPU)
        with torch.no_grad():  # lazy layers take their sizes from the first rows that they see
            module.eval()(inputs(inputs.blank).contiguous())
    return module


class Replica:
    """A network on a device. Flat, it is its trained tensors, other floats, then integers.

    The tensors that are named in `omitted` are in no flat model, and keep their first values.
    """

    def __init__(
        self,
        build: Callable[[], nn.Module],
        task: Task,
        training: Training,
        omitted: frozenset[str],
        device: torch.device,
        seed: int = 0,
    ) -> None:
        self.module = module = new_module(build, task, seed).to(device)
        self.device, self.training, self.inputs = device, training, Inputs(task, device)
        self._channels_last = len(task.shape) == 3 and self._try_channels_last()
        freeze_statistics(module)

        names: dict[Tensor, tuple[str, ...]] = defaultdict(tuple)
        for name, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor):
                names[tensor] += (name,)
        self.trained: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        trained = set(self.trained)
        others = [t for t in names if t not in trained and omitted.isdisjoint(names[t])]
        buffers = [tensor for tensor in others if tensor.is_floating_point()]
        counters = [tensor for tensor in others if not tensor.is_floating_point()]
        frozen = [tensor for name, tensor in frozen_tensors(module).items() if name not in omitted]
        self.tensors = self.trained + buffers + counters
        layers = dict(module.named_modules())
        infos = tuple(_info(layers, names[tensor], tensor) for tensor in self.tensors)
        self.layout = Layout(
            _size(self.trained), 0, _size(buffers), _size(counters), _size(frozen), tensors=infos
        )

        self._start = [torch.empty_like(tensor) for tensor in self.trained]
        self._offset: list[Tensor] = []
        self._norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm1d)]
        self._norms_rest = False
        self.rule = local_rule(training)
        self._rule_repeats = overrides(self.rule, LocalRule, "step")
        self.optimizer = self._new_optimizer(training.lr)

    @torch.no_grad()
    def _try_channels_last(self) -> bool:
        """Convert the module to channels-last, unless that breaks a `view` of its activations."""
        try:
            self.module.to(memory_format=torch.channels_last).eval()(self.inputs(self.inputs.blank))
        except RuntimeError:
            self.module.to(memory_format=torch.contiguous_format)
            return False
        return True

    def _new_optimizer(self, lr: float) -> torch.optim.Optimizer:
        """Biases and normalisation's scales and shifts have one dimension, and do not decay."""
        weights = [tensor for tensor in self.trained if tensor.ndim > 1]
        others = [tensor for tensor in self.trained if tensor.ndim <= 1]
        decays = ((weights, self.training.weight_decay), (others, 0.0))
        groups = [{"params": own, "weight_decay": decay} for own, decay in decays if own]
        return self.rule.optimizer(groups, replace(self.training, lr=lr))

    def upload(self, array: Array) -> Tensor:
        """Return a copy of an array on the network's device."""
        return torch.tensor(array, device=self.device)

    def upload_labels(self, y: Array) -> Tensor:
        """Return numbers or classes in the type that PyTorch's losses take."""
        return self.upload(y.astype(np.float32 if y.dtype.kind == "f" else np.int64))

    def unflatten(self, flat: Array | Sequence[Array], like: list[Tensor]) -> list[Tensor]:
        """Cut a copy of [..., parameters] into tensors [..., *shape], for each shape in `like`."""
        whole = torch.from_numpy(np.array(flat, np.float32)).to(self.device)
        pieces = whole.split([tensor.numel() for tensor in like], dim=-1)
        return [
            piece.reshape(whole.shape[:-1] + tensor.shape).to(tensor.dtype).contiguous()
            for piece, tensor in zip(pieces, like, strict=True)
        ]

    def load(self, model: Array) -> None:
        """Take on a flat model."""
        assign(self.tensors, self.unflatten(model, self.tensors))

    def flat(self) -> Tensor:
        """Return the flat model, on the device."""
        return torch.cat([tensor.detach().reshape(-1).float() for tensor in self.tensors])

    def dump(self) -> Array:
        """Return the flat model."""
        return self.flat().numpy(force=True)

    @torch.no_grad()
    def begin(self, job: Job) -> None:
        """Start a job, with no memory of the last.

        The tensors that a step reads stay where they are, since a captured step knows them by
        address. So our own optimizer is kept and its momentum zeroed, which also saves time.
        """
        self._job = job
        self.load(job.model)
        self.module.train()
        if job.proximal or self.training.local:
            assign(self._start, self.trained)
        if job.gradient_offset is not None:
            self._offset = self._offset or copies(self.trained)
            assign(self._offset, self.unflatten(job.gradient_offset, self.trained))
        if self.training.local:
            self.optimizer = self._new_optimizer(job.lr)
        else:
            for group in self.optimizer.param_groups:
                group["lr"] = job.lr
        for tensor in self.optimizer_state():
            tensor.zero_()
        self.rule.begin(self.module, job)

    def optimizer_state(self) -> list[Tensor]:
        """Return the tensors that the optimizer carries from step to step."""
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return [value for value in values if isinstance(value, Tensor)]

    def scaled(self, x: Tensor, moves: Tensor | None = None) -> Tensor:
        """Return stored rows as the module takes them."""
        inputs = self.inputs(x, moves)
        return inputs if self._channels_last else inputs.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        """Return the network's outputs for stored rows, [rows, outputs]."""
        outputs = self.module(self.scaled(x))
        return outputs.reshape(len(x), -1)

    def forward_with(self, tensors: list[Tensor], inputs: Tensor) -> Tensor:
        """Return [rows, outputs] for scaled rows, with `tensors` in place of its first ones."""
        pairs = zip(self.layout.tensors, tensors, strict=False)
        named = {name: tensor for info, tensor in pairs for name in info.names}
        outputs = functional_call(self.module, named, (inputs,), tie_weights=False)
        return outputs.reshape(len(inputs), -1)

    def set_training(self, rows: int) -> None:
        """Ready the module for a batch. One row has no variance to be normalised by."""
        if self._norms_rest or not self.module.training:
            self.module.train()
        self._norms_rest = rows == 1 and bool(self._norms)
        if self._norms_rest:
            for norm in self._norms:
                norm.eval()

    def step(
        self, x: Tensor, y: Tensor, moves: Tensor | None, precision: torch.dtype | None = None
    ) -> None:
        """Take one step of the job; with `precision`, computing the outputs in that type."""
        self.set_training(y.shape[0])
        job, generator = self._job, generator_of(self.device)
        draws = generator.get_state() if job.sharpness or self._rule_repeats else None
        calls = 0

        def gradients() -> Tensor:
            nonlocal calls
            calls += 1
            if calls == 1 or draws is None:
                return self._backward(x, y, moves, precision)
            generator.set_state(draws)
            with _restored(list(self.module.buffers())):
                return self._backward(x, y, moves, precision)

        def closure() -> Tensor:
            with torch.enable_grad():
                loss = gradients()
                if job.sharpness:
                    with _restored(self.trained):
                        self._climb(job.sharpness)
                        gradients()
                if job.proximal or job.gradient_offset is not None:
                    loss = loss + self._add_pull_and_offset(job)
            return loss

        self.rule.step(self.optimizer, closure)

    def _backward(
        self, x: Tensor, y: Tensor, moves: Tensor | None, precision: torch.dtype | None
    ) -> Tensor:
        for tensor in self.trained:
            tensor.grad = None
        # A capture cannot use autocast's cache of converted weights.
        lower = precision and torch.autocast(self.device.type, precision, cache_enabled=False)
        with lower or nullcontext():
            loss = self.rule.objective(self.module, self.scaled(x, moves), y)
        if self.training.local:
            loss = loss + self.rule.penalty(self.trained, self._start)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def _climb(self, radius: float) -> None:
        """Move by `radius` along the gradient."""
        moved = [(tensor, tensor.grad) for tensor in self.trained if tensor.grad is not None]
        length = torch.stack([gradient.norm() for _, gradient in moved]).norm().clamp(min=1e-30)
        for tensor, gradient in moved:
            tensor.add_(gradient / length, alpha=radius)

    def _add_pull_and_offset(self, job: Job) -> Tensor:
        """Add the gradients of the job's two extra terms, and return their value."""
        terms = []
        if job.proximal:
            pairs = zip(self.trained, self._start, strict=True)
            terms += [job.proximal / 2 * (now - then).square().sum() for now, then in pairs]
        if job.gradient_offset is not None:
            pairs = zip(self.trained, self._offset, strict=True)
            terms += [(now * offset).sum() for now, offset in pairs]
        total = torch.stack(terms).sum()
        total.backward()
        return total.detach()


def _size(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _info(layers: dict[str, nn.Module], names: tuple[str, ...], tensor: Tensor) -> TensorInfo:
    info = TensorInfo(names, tuple(tensor.shape))
    layer = layers.get(info.layer) if names else None
    return replace(info, kind=type(layer).__name__)


def generator_of(device: torch.device) -> torch.Generator:
    """Return the generator that dropout draws from."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def copies(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors' present values."""
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def assign(tensors: list[Tensor], values: list[Tensor]) -> None:
    """Write values into tensors, unseen by autograd."""
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


@contextmanager
def _restored(tensors: list[Tensor]) -> Iterator[None]:
    """Put these tensors' values back afterwards."""
    before = copies(tensors)
    yield
    assign(tensors, before)
