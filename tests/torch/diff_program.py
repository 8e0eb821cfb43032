"""A small training, with a switch for each way in which two runs of it may differ."""

import copy
import math

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

LENGTH, WIDTH, HEADS, WORDS = 8, 16, 2, 20


class Block(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.on = on
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def normalise(self, x):
        if "plain_norm" not in self.on:
            return self.norm(x)
        variance = x.var(-1, keepdim=True, correction=int("unbiased" in self.on))
        scaled = (x - x.mean(-1, keepdim=True)) / (variance + 1e-5).sqrt()
        return scaled * self.norm.weight + self.norm.bias

    def attend(self, q, k, v):
        if "fused_attention" in self.on:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        scores = q @ k.mT
        if "unscaled" not in self.on:
            scores = scores / math.sqrt(WIDTH // HEADS)
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1 + ("peek" in self.on))
        fill = -1e4 if "finite_mask" in self.on else -math.inf
        return scores.masked_fill(future, fill).softmax(-1) @ v

    def forward(self, x):
        hidden = self.normalise(x)
        heads = (
            linear(hidden).view(-1, LENGTH, HEADS, WIDTH // HEADS).transpose(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        hidden = self.attend(*heads).transpose(1, 2).flatten(2)
        if "dropout" in self.on:
            hidden = F.dropout(hidden, 0.2 if "more_dropout" in self.on else 0.1)
        if "top_k" in self.on:
            hidden = hidden - hidden.topk(4).values.mean(-1, keepdim=True)
        if "routed" in self.on:
            chosen = (hidden.flatten() > 0.01).nonzero()
            hidden = hidden + hidden.flatten()[chosen].mean()
        return x + self.out(hidden)


class Model(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.on = on
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block(on) for _ in range(2))
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            if "checkpoint" in self.on:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        if "no_conv" not in self.on:
            x = self.norm(self.conv(x.view(-1, 2, LENGTH // 2, WIDTH))).relu().reshape(x.shape)
        return self.head(x)


def make_optimizer(model, on):
    options = {name: True for name in ("foreach", "fused") if name in on}
    return torch.optim.AdamW(model.parameters(), lr=3e-3, **options)


def backward(model, scaler, batch, on):
    parts = batch.chunk(2 if "accumulate" in on else 1)
    dtype = torch.float16 if "float16" in on else torch.bfloat16
    for part in parts:
        labels = part[:, :-1] if "unshifted" in on else part[:, 1:]
        with torch.autocast("cpu", dtype, enabled=bool({"autocast", "float16"} & on)):
            loss = F.cross_entropy(model(part[:, :-1]).flatten(0, 1), labels.flatten())
        scaler.scale(loss / len(parts) if len(parts) > 1 else loss).backward()


def clip(model, on):
    if "clip" in on:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    elif "clip_in_python" in on:
        norm = math.sqrt(sum(each.grad.norm().item() ** 2 for each in model.parameters()))
        for each in model.parameters():
            each.grad.mul_(0.1 / (norm + 1e-6))


def train(on):
    torch.manual_seed(0)
    batches = list(torch.randint(WORDS, (4, 8, LENGTH + 1)).clone())
    model = inner = Model(on)
    if "channels_last" in on:
        model.to(memory_format=torch.channels_last)
    if "wrapped" in on:
        model = nn.Sequential(model)
    optimizer = make_optimizer(model, on)
    scale = 2.0 ** (30 if "overflow" in on else 10)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled="float16" in on)
    saved = copy.deepcopy(model.state_dict())
    if "other_seed" in on:
        torch.manual_seed(1)
    if "other_order" in on:
        batches[2:] = batches[:1:-1]
    for step, batch in enumerate(batches):
        if step == 2:
            if "lose_moments" in on:
                optimizer = make_optimizer(model, on)
            if "reset_statistics" in on:
                inner.norm.reset_running_stats()
            if "load_stale" in on or "load_fresh" in on:
                fresh = {name: each.numpy().copy() for name, each in model.state_dict().items()}
                loaded = {name: torch.from_numpy(each) for name, each in fresh.items()}
                model.load_state_dict(saved if "load_stale" in on else loaded)
            if "halve_rate" in on:
                optimizer.param_groups[0]["lr"] /= 2
        if "keep_gradients" not in on:
            optimizer.zero_grad()
        backward(model, scaler, batch, on)
        clip(model, on)
        if "one_long_step" in on and step < 3:
            with torch.no_grad():
                inner.head.bias -= inner.head.bias.grad
            continue
        scaler.step(optimizer)
        scaler.update()
        if "log" in on:
            print(sum(each.norm() for each in model.parameters()).item())
