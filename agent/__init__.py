"""Fleet Agent: a self-hosted CI runner for TPU, AMD and NVIDIA hosts."""

__version__ = "0.1.0"
