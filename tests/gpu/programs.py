"""Small trainings that meet what only a GPU does. Usage: programs.py PROGRAM WAY DEVICE

Each gives a step and its batches. The batch of step `BAD` spoils the line marked as the fault.
On the CPU, `stand_ins` plays the GPU's part.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import nanhunt
import stand_ins

BAD, ROW, STEPS = 4, 5, 7


def trains(model, loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def spoiled(make, value):
    for number in range(STEPS):
        batch = make()
        if number == BAD:
            batch[ROW] = value
            print("the bad step begins", flush=True)
        yield (batch,)


def positive_rows(device, bad=-3):
    return spoiled(lambda: torch.rand(8, 4, device=device) + 8, bad)


def indexes(device):
    return spoiled(lambda: torch.randint(3, [8], device=device), 3)


def label(device):
    model, x = nn.Linear(4, 3).to(device), torch.randn(8, 4, device=device)

    def loss_of(labels):
        return F.cross_entropy(model(x), labels)  # fault of label

    return trains(model, loss_of), indexes(device)


def token(device):
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 1)).to(device)

    def loss_of(tokens):
        return model(tokens).square().mean()  # fault of token

    return trains(model, loss_of, torch.optim.AdamW(model.parameters())), indexes(device)


def index(device):
    model, x = nn.Linear(4, 3).to(device), torch.randn(8, 4, device=device)

    def loss_of(actions):
        return model(x).gather(1, actions[:, None]).square().mean()  # fault of index

    return trains(model, loss_of), indexes(device)


def probability(device):
    model = nn.Linear(4, 4).to(device)

    def loss_of(x):
        odds = torch.log(x + model(x).tanh())  # fault of probability
        return F.binary_cross_entropy(odds.sigmoid(), torch.ones_like(odds))

    return trains(model, loss_of), positive_rows(device)


def sampling(device):
    model = nn.Linear(4, 4).to(device)

    def loss_of(x):
        scores = torch.log(x + model(x).tanh())  # fault of sampling
        return -scores.gather(1, torch.multinomial(scores.softmax(1), 1)).mean()

    return trains(model, loss_of), positive_rows(device)


def late_assert(device):
    """Nothing can forestall this one, as nothing can those of compiled code."""
    model = nn.Linear(4, 4).to(device)

    def loss_of(x):
        torch._assert_async((x > 0).all())
        return model(x).mean()

    return trains(model, loss_of), positive_rows(device)


def labelled_samples():
    samples = [{"x": torch.randn(4), "labels": number % 3} for number in range(8 * STEPS)]
    samples[8 * BAD + ROW]["labels"] = 3
    return samples


def transformers_late_assert(device):
    transformers_label(device, is_late=True)


def transformers_label(device, is_late=False):
    import transformers

    import nanhunt.transformers

    class Classifier(nn.Linear):
        def forward(self, x, labels):
            scores = super().forward(x)
            if is_late:
                is_valid, labels = (labels < 3).all(), labels % 3
                # The last kernel of the backward pass, so that the Trainer's own code meets it.
                self.weight.register_hook(lambda _: torch._assert_async(is_valid))
            return {"loss": F.cross_entropy(scores, labels)}  # fault of transformers_label

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(labelled_samples(), 8)

    options = {"max_steps": STEPS, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", use_cpu=device == "cpu", **options)
    InOrder(Classifier(4, 3), arguments, callbacks=[nanhunt.transformers.Watch()]).train()


def lightning_label(device):
    import lightning

    import nanhunt.lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 3)

        def training_step(self, batch):
            scores = self.head(batch["x"])
            return F.cross_entropy(scores, batch["labels"])  # fault of lightning_label

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        callbacks=[nanhunt.lightning.Watch()],
        **options,
    )
    trainer.fit(Classifier(), torch.utils.data.DataLoader(labelled_samples(), 8))


class Logarithm(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return torch.log(x + self.linear(x).tanh())  # fault of others


def start_nccl(device):
    backend = "nccl" if device == "cuda" else stand_ins.nccl()
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def collectives(device):
    start_nccl(device)
    model = Logarithm().to(device)

    def loss_of(x):
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        return model(x).mean()

    return trains(model, loss_of), positive_rows(device)


def slow_collective(device):
    """As if the other ranks came later than nanhunt cares to wait."""
    from nanhunt.torch.capture import dispatch

    dispatch._COLLECTIVE_SECONDS = 0.05
    start_nccl(device)
    model = nn.Linear(4, 4).to(device)

    def loss_of(x):
        torch.cuda._sleep(10**9) if device == "cuda" else stand_ins.keep_busy(0.3)
        dist.all_reduce(x, async_op=True).wait()
        return model(x).mean()

    return trains(model, loss_of), positive_rows(device)


def ddp(device):
    start_nccl(device) if device == "cuda" else stand_ins.start_gloo()
    model = nn.parallel.DistributedDataParallel(Logarithm().to(device))
    return trains(model, lambda x: model(x).mean()), positive_rows(device)


def fsdp(device):
    from torch.distributed.fsdp import fully_shard

    start_nccl(device) if device == "cuda" else stand_ins.start_gloo()
    model = fully_shard(Logarithm().to(device))
    return trains(model, lambda x: model(x).mean()), positive_rows(device)


def data_parallel(device):
    inner = Logarithm().to(device)
    model = nn.DataParallel(inner, [0, 0]) if device == "cuda" else stand_ins.DataParallel(inner)
    return trains(model, lambda x: model(x).mean()), positive_rows(device)


def data_parallel_gradient(device):
    class Root(nn.Linear):
        def forward(self, x):
            return (x * super().forward(x).square()).sqrt()  # fault of data_parallel_gradient

    inner = Root(4, 4).to(device)
    model = nn.DataParallel(inner, [0, 0]) if device == "cuda" else stand_ins.DataParallel(inner)
    return trains(model, lambda x: model(x).mean()), positive_rows(device, bad=0)


def atomics(device):
    """No step would give the same bits twice, and the fault lies in the weights as they are."""
    model, rows = nn.Linear(4, 4).to(device), torch.randint(8, [1 << 16], device=device)
    model.room = nn.Parameter(torch.tensor(0.01 * BAD - 0.005, device=device))
    if device == "cpu":
        model.weight.register_hook(stand_ins.in_any_order)

    def loss_of(x):
        room = torch.log(model.room)  # fault of atomics
        return model(x).index_select(0, rows).square().mean() + model.room + 0 * room

    return trains(model, loss_of), ((torch.rand(8, 4, device=device),) for _ in range(STEPS))


def axpb_for(device):
    """`axpb(x, y, a, keep, b)` sets y to a * x + keep * y + b, through their addresses."""
    if device == "cpu":
        return stand_ins.axpb
    from triton_kernels import axpb

    return axpb


def triton_result(device):
    axpb, model = axpb_for(device), Logarithm().to(device)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return axpb(x, torch.empty_like(x), 2.0, False, 0.0)

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.contiguous()
            return axpb(gradient, torch.empty_like(gradient), 2.0, False, 0.0)

    return trains(model, lambda x: Double.apply(model(x)).square().mean()), positive_rows(device)


def triton_in_place(device):
    axpb, model = axpb_for(device), nn.Linear(4, 4).to(device)

    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return axpb(x, x, 1.0, False, -5.0)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def loss_of(x):
        shifted = Shift.apply(x + model(x).tanh())
        return torch.log(shifted).square().mean()  # fault of triton_in_place

    return trains(model, loss_of), positive_rows(device, bad=3)


def triton_optimizer(device):
    axpb, model = axpb_for(device), Logarithm().to(device)

    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                axpb(parameter.grad, parameter, -0.01, True, 0.0)

    optimizer = Descent(model.parameters(), {"lr": 0.01})
    return trains(model, lambda x: model(x).square().mean(), optimizer), positive_rows(device)


def padding(device):
    """The efficient kernel's 20 rows are padded to 32, and dropout leaves it opaque."""
    model = nn.ParameterList(torch.randn(2, 2, 20, 8).half() for _ in "qkv").to(device)
    attend = F.scaled_dot_product_attention if device == "cuda" else stand_ins.efficient_attention()

    def loss_of(scales):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            mixed = attend(*model, dropout_p=0.1)
        return mixed.float().sum() * scales.max()  # fault of padding

    return trains(model, loss_of), spoiled(lambda: torch.ones(8, device=device), 1e5)


def reduce_overhead(device):
    model = Logarithm().to(device)
    if device == "cuda":
        compiled = torch.compile(model, mode="reduce-overhead")
    else:
        compiled = stand_ins.ReduceOverhead(model)
    return trains(model, lambda x: compiled(x).mean()), positive_rows(device)


def graph(device):
    """Three eager steps, a capture, and replays, as in PyTorch's notes on CUDA graphs."""
    model, static = Logarithm().to(device), torch.rand(8, 4, device=device) + 8
    eager = trains(model, lambda x: model(x).mean())
    cuda = torch.cuda if device == "cuda" else stand_ins.cuda_graphs()
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        for _ in range(3):
            eager(static)
    cuda.current_stream().wait_stream(side)
    captured = cuda.CUDAGraph()
    with cuda.graph(captured):
        loss = eager(static)

    def step(x):
        static.copy_(x)
        captured.replay()
        return loss

    return step, positive_rows(device)


def heavy_state(device):
    """Its memory is nearly all parameters, gradients and moments."""
    width = 2048 if device == "cuda" else 16
    layers = (nn.Linear(width, width) for _ in range(12))
    model = nn.Sequential(Logarithm(), nn.Linear(4, width), *layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return trains(model, lambda x: model(x).square().mean(), optimizer), positive_rows(device)


def heavy_logits(device):
    """Its memory is nearly all logits, which hold NaN in the bad step."""
    words = 1 << 23 if device == "cuda" else 64
    model = nn.Sequential(Logarithm(), nn.Linear(4, 1)).to(device)
    return trains(model, lambda x: (model(x).expand(8, words) * 2).mean()), positive_rows(device)


def heavy_attention(device):
    """Eight batches to a step, whose opaque results and dropout masks PyTorch frees one by one."""
    length, width = (1024, 512) if device == "cuda" else (4, 16)
    layers = (nn.TransformerEncoderLayer(width, 8, width, batch_first=True) for _ in range(4))
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step(x):
        optimizer.zero_grad()
        for _ in range(8):
            model(x).square().mean().backward()
        optimizer.step()

    return step, ((torch.randn(8, length, width, device=device),) for _ in range(4))


def train(step, batches, way):
    step = nanhunt.watch(step) if way == "watch" else step
    for number, batch in enumerate(batches):
        if way == "block" and number == BAD:
            with nanhunt.record("trace.h5"):
                step(*batch)
            return
        step(*batch)


def main(name, way, device):
    torch.manual_seed(0)
    if device == "cuda":
        torch.cuda.set_device(0)
    else:
        stand_ins.gpu()
    try:
        training = globals()[name](device)
        if training is not None:
            train(*training, way)
    finally:
        if device == "cuda" and name.startswith("heavy"):
            with open("peak", "w") as file:
                file.write(str(torch.cuda.max_memory_allocated()))
    print("the training ended", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    main(*sys.argv[1:])
