"""Runs the PyTorch programs of the causes' pages."""

import torch

from cause_pages import run_source


def run_program(source, folder):
    torch.manual_seed(0)
    try:
        return run_source(source, folder)
    finally:
        torch.use_deterministic_algorithms(False)
