"""LoRA on a text encoder. It needs `pip install transformers`, and a table of text and label.

python -m examples.lora texts.csv tokens.npz
fedgen run dataset=tokens.npz model=examples.lora:Classifier independent-init=true
"""

import sys

import numpy as np
import pandas as pd
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from fedgen_flwr import Family, Task

NAME, RANK, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 4, 32
DEFAULTS = {"optimizer": "adamw", "lr": 0.005, "batch-size": 8}


class LowRank(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen, self.down = frozen, nn.Linear(frozen.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


class Classifier(nn.Module):
    family = Family("a text encoder with LoRA", defaults=DEFAULTS, inputs="integers")

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME).requires_grad_(False)
        for own in (layer.attention.self for layer in self.encoder.encoder.layer):
            own.query, own.value = LowRank(own.query), LowRank(own.value)
        self.head = nn.Linear(self.encoder.config.hidden_size, task.classes)

    def forward(self, ids: Tensor) -> Tensor:
        mask = (ids != 0).float()  # 0 pads a short text
        states = self.encoder(ids, attention_mask=mask).last_hidden_state * mask[..., None]
        return self.head(states.sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


if __name__ == "__main__":
    table, tokenize = pd.read_csv(sys.argv[1], dtype=str), AutoTokenizer.from_pretrained(NAME)
    ids = tokenize([*table["text"]], padding="max_length", truncation=True, max_length=TOKENS)
    np.savez(sys.argv[2], x=ids["input_ids"], y=table["label"].to_numpy(str))
