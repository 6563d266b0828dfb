"""A new head on a frozen image backbone. It needs `pip install timm`.

The folder has a subfolder for each class, with images of any size.

fedgen run dataset=photos model=examples.new_head:Classifier independent-init=true
"""

import timm
import torch
from torch import Tensor, nn

from fedgen_flwr import Family, Task

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Classifier(nn.Module):
    family = Family(
        "a new head on ResNet-18",
        defaults={"optimizer": "adam", "lr": 0.01, "batch-size": 8},
        inputs="raw",
        image_size=(224, 224),
    )

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
        self.backbone.requires_grad_(False)
        self.head = nn.Linear(512, task.classes)

    def forward(self, pixels: Tensor) -> Tensor:
        """Take [rows, channels, height, width] from 0 to 255. One grey channel becomes three."""
        mean, deviation = (torch.tensor(v).to(pixels).view(3, 1, 1) for v in (MEAN, DEVIATION))
        return self.head(self.backbone((pixels / 255 - mean) / deviation))
