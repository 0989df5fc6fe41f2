"""Small noisy pictures of four shapes, and a network that tells them apart."""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

SIDE = 16


def draw(shape: int, generator: torch.Generator) -> Tensor:
    centre = 6 + 4 * torch.rand(2, 1, 1, generator=generator)
    radius = 3 + 2 * torch.rand((), generator=generator)
    grid = torch.stack(torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij"))
    offsets = (grid - centre).abs()
    disc, square = offsets.norm(dim=0) < radius, offsets.amax(0) < radius
    ring, cross = disc & (offsets.norm(dim=0) > radius - 1.5), square & (offsets.amin(0) < 1)
    noise = torch.randn(1, SIDE, SIDE, generator=generator)
    return (disc, square, ring, cross)[shape] + 0.5 * noise


class Shapes(Dataset[tuple[Tensor, int]]):
    def __init__(self, count: int, seed: int, is_augmented: bool = False) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.images = [draw(index % 4, generator) for index in range(count)]
        self.is_augmented = is_augmented

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        if self.is_augmented:
            image = image.rot90(int(torch.randint(4, ())), (1, 2))
            image = image.roll(torch.randint(-1, 2, (2,)).tolist(), (1, 2))
        return image, index % 4


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * (SIDE // 4) ** 2, 4)),
    )
