# Goes on from a Hugging Face model. docs/models.md has the commands that make these two paths.
name: fine-tune
model: {from: distilgpt2, context: 128}
data: {path: my.npy, validation: 0.02}
train: {steps: 20, batch: 4, slots: 2, log_every: 5}
optimizer: {lr: 1e-4, warmup: 2}
