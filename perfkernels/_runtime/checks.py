"""Argument checks. Each error names the argument."""

import torch

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def check_tensor(
    name: str,
    value: torch.Tensor,
    device: torch.device | None = None,
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES,
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    if device is None:
        if not (value.is_cuda or value.is_cpu or value.is_meta):
            raise ValueError(f"{name} must be on a CUDA device or the CPU, not on {value.device}")
    elif value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other arguments are on {device}")


def check_eps(eps: float) -> None:
    if not isinstance(eps, (int, float)):
        raise TypeError(f"eps must be a number, not {type(eps).__name__}")
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more, not {eps}")


def check_rank(name: str, value: torch.Tensor, least: int, most: int | None = None) -> None:
    if value.ndim < least or (most is not None and value.ndim > most):
        wanted = f"{least}" if most == least else f"at least {least}"
        raise ValueError(f"{name} must have {wanted} dimensions, but has shape {tuple(value.shape)}")


def check_vector(name: str, value: torch.Tensor, length: int, device: torch.device) -> None:
    """A float tensor of any shape that holds this many values."""
    check_tensor(name, value, device)
    if value.numel() != length:
        raise ValueError(f"{name} must hold {length} values, but has shape {tuple(value.shape)}")


def check_out_dtype(out_dtype: torch.dtype) -> None:
    if out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, FLOAT_DTYPES))}, not {out_dtype}")
