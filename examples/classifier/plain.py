"""An image classifier with augmentation, BatchNorm, validation and early stopping."""

import math

import torch
from shapes import Shapes, network
from torch.utils.data import DataLoader

torch.manual_seed(0)
torch.set_num_threads(1)
model = network()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
training, validation = Shapes(1000, seed=1, is_augmented=True), Shapes(400, seed=2)
validation_loader = DataLoader(validation, batch_size=50)
best = {"loss": math.inf, "epochs_ago": 0}


def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
    images, labels = batch
    return torch.nn.functional.cross_entropy(model(images), labels)


loader = DataLoader(training, batch_size=64, shuffle=True, num_workers=1)
for _ in range(50):
    for batch in loader:
        optimizer.zero_grad()
        torch.autograd.backward(loss_of(batch))
        optimizer.step()
    model.eval()
    loss = sum(loss_of(batch).item() for batch in validation_loader) / len(validation_loader)
    model.train()
    print(f"validation loss {loss:.4f}", flush=True)
    best["epochs_ago"] = 0 if loss < best["loss"] else best["epochs_ago"] + 1
    best["loss"] = min(loss, best["loss"])
    if best["epochs_ago"] == 3:
        break
print(f"the best was {best['loss']:.4f}")
