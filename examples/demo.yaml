# A small GPT that learns the bytes of a text. scripts/demo runs it, and sets data.path.
name: demo
model: {family: gpt2, layers: 4, heads: 4, width: 128, context: 64}
data: {path: ../README.md, validation: 0.1}
train: {steps: 1500, batch: 12, slots: 2, seed: 1, log_every: 100}
optimizer: {lr: 2e-3, min_lr: 2e-4, warmup: 100, beta2: 0.99, weight_decay: 0.1}
