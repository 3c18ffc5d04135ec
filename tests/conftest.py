"""Settings for every test: Weights & Biases stays offline, and torch keeps to one thread."""

import os

import torch

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
torch.set_num_threads(1)
