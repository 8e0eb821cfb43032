"""Trainings that need nothing but PyTorch, chosen for the kernels that they reach on CUDA."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.spread, self.join = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
            nn.Dropout(0.1),
        )

    def forward(self, x):
        parts = self.spread(self.norms[0](x)).unflatten(-1, (3, self.heads, -1))
        mixed = F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.join(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt2(nn.Module):
    """GPT-2 without dropout inside its attention, which would make that op opaque."""

    def __init__(self, vocabulary=50257, width=768, layers=12, heads=12):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.norm = nn.LSTMCell(8, 16), nn.GRUCell(16, 10), nn.RMSNorm(10)

    def forward(self, sequence):
        state = hidden = None
        for frame in sequence.unbind(1):
            state = self.lstm(frame, state)
            hidden = self.gru(state[0], hidden)
        return self.norm(hidden)


@dataclass
class Training:
    model: nn.Module
    batch: torch.Tensor
    labels: torch.Tensor
    optimizer: torch.optim.Optimizer
    autocast: torch.dtype | None = None
    context: Callable = contextlib.nullcontext
    # Of the replayed gradients, in their global norm.
    tolerance: float = 1e-4

    def step(self):
        self.optimizer.zero_grad()
        narrow = torch.autocast(self.batch.device.type, self.autocast, self.autocast is not None)
        with self.context(), narrow:
            loss = F.cross_entropy(self.model(self.batch), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss


def language(device, batch_shape=(2, 40), fused=None, autocast=None, kernel=None, **sizes):
    model = Gpt2(**sizes).to(device)
    tokens = torch.randint(model.tokens.num_embeddings, batch_shape, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    training = Training(model, tokens, tokens.roll(-1, 1).flatten(), optimizer, autocast)
    if autocast:
        training.tolerance = 5e-2
    if kernel and device != "cpu":
        training.context = lambda: sdpa_kernel(kernel)
    return training


def small_language(**options):
    sizes = {"vocabulary": 100, "width": 64, "layers": 1, "heads": 2}
    return lambda device: language(device, **sizes, **options)


def classifier(device, model, batch_shape, **options):
    model = model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    batch = torch.randn(batch_shape, device=device)
    labels = torch.randint(10, batch_shape[:1], device=device)
    return Training(model, batch, labels, optimizer, **options)


def convolutional(device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 16, 3, groups=4), nn.GroupNorm(2, 16), nn.SiLU(), nn.AvgPool2d(2)),
        *(nn.ConvTranspose2d(16, 8, 3, stride=2), nn.Upsample(scale_factor=2, mode="bilinear")),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)),
    )
    # cuDNN uses TF32 unless it is told not to.
    return classifier(device, model, (4, 3, 16, 16), tolerance=2e-2)


TRAININGS = {
    "efficient attention, float32": small_language(kernel=SDPBackend.EFFICIENT_ATTENTION),
    "flash attention, bfloat16, fused AdamW": small_language(
        kernel=SDPBackend.FLASH_ATTENTION, autocast=torch.bfloat16, fused=True
    ),
    "cuDNN attention, float16": small_language(
        kernel=SDPBackend.CUDNN_ATTENTION, autocast=torch.float16
    ),
    "convolutions, batch norm, pooling": convolutional,
    "recurrent cells": lambda device: classifier(device, Recurrent(), (4, 3, 8)),
}


def add_unsafe_where(training):
    def spoil(module, args, output):
        return output + torch.where(output > 0, torch.sqrt(output), 0.0)

    training.model.register_forward_hook(spoil)
