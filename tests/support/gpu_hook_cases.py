"""Two ranks that share a device, with the hook. They use Gloo: NCCL wants a GPU for each."""

import copy
import os

import torch
import torch.distributed as dist
from gpu_net import arrays, forward, make_net, make_scaler, on_own_stream, prepare, tokens_of
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gradwire.torch

STEPS = 6


def join(device, place):
    meeting, rank = place
    device = prepare(device)
    if device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    return device, rank


def whole(tensor):
    """A shard of one rank is the whole tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gradients_of(model):
    return arrays({n: whole(p.grad) for n, p in model.named_parameters() if p.requires_grad})


def mean_gradients(plain, model, step, precision, scale):
    """Of both ranks' batches at `model`'s weights, by a copy that exchanges nothing."""
    with torch.no_grad():
        for ours, theirs in zip(plain.parameters(), model.parameters(), strict=True):
            ours.copy_(whole(theirs))
    each = []
    for rank in (0, 1):
        plain.zero_grad()
        tokens = tokens_of(step, rank, plain.positions.device)
        (forward(plain, tokens, precision) * scale).backward()
        each.append(gradients_of(plain))
    return {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}


def shard(net, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(torch.device(device).type, (2, 1), mesh_dim_names=("machine", "shard"))
    for module in (net.qkv, net.head, net):
        fully_shard(module, mesh=mesh["shard"])
    return net


def train(device, place, codec="none", precision="fp32", streams=None, is_sharded=False):
    """Returns each step's averages, with what they should be."""
    device, rank = join(device, place)
    net = make_net(device, precision, streams=streams)
    plain = copy.deepcopy(net)
    plain.streams = None
    steps = []
    with on_own_stream(device, streams == "all"):
        if is_sharded:
            model = shard(net, device)
        else:
            model = DistributedDataParallel(net, bucket_cap_mb=0.02)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        scaler = make_scaler(device, precision)
        hook = gradwire.torch.register(model, "hooked", codec=codec, bucket_bytes=32768, timeout=60)
        for step in range(STEPS):
            expected = mean_gradients(plain, net, step, precision, scaler.get_scale())
            optimizer.zero_grad()
            scaler.scale(forward(model, tokens_of(step, rank, device), precision)).backward()
            steps.append((gradients_of(net), expected, hook.outcome.finite))
            scaler.step(optimizer)
            scaler.update()
    statistics = hook.statistics()
    hook.close()
    return {"steps": steps, "statistics": statistics}


def with_lightning(device, place):
    """Each rank is a node of its own. It fits without the callback, and then with it."""
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    import gradwire.lightning

    device, rank = join(device, place)
    os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank))
    batches, exchanged = [tokens_of(step, rank, "cpu") for step in range(2 * STEPS)], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_net("cpu")

        def training_step(self, batch):
            return self.net(batch)

        def on_train_epoch_end(self):
            hooks = [each.hook for each in self.trainer.callbacks if hasattr(each, "hook")]
            exchanged.extend(hook.statistics().steps for hook in hooks)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(*callbacks):
        module = Module()
        lightning.Trainer(
            accelerator=torch.device(device).type,
            devices=1 if device == "cpu" else [device.index],
            num_nodes=2,
            strategy=DDPStrategy(process_group_backend="gloo"),
            use_distributed_sampler=False,
            plugins=[LightningEnvironment()],
            max_epochs=1,
            accumulate_grad_batches=2,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, DataLoader(batches, None))
        return arrays(dict(module.named_parameters()))

    start = arrays(dict(Module().named_parameters()))
    expected = fit()
    found = fit(gradwire.lightning.Callback("lightning", timeout=60))
    return {"start": start, "expected": expected, "found": found, "exchanged": exchanged}
