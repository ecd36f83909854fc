"""The checks that stand between a tensor and the raw address that C++ gets."""

import torch

from shunter._core import InvalidInput

ROW_ALIGNMENT = 16  # The kernels move values in vectors of this many bytes.


def describe(tensor: object) -> str:
    if not isinstance(tensor, torch.Tensor):
        return type(tensor).__name__
    return f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"


def require_tensor(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if not (
        isinstance(tensor, torch.Tensor)
        and tensor.shape == shape
        and tensor.dtype == dtype
        and tensor.device == device
    ):
        raise InvalidInput(f"{name} must be {list(shape)} of {dtype} on {device}, but is {describe(tensor)}")


def require_matrix(name: str, tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the tensor's shape."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 2:
        raise InvalidInput(f"{name} must be a tensor of two dimensions, but is {describe(tensor)}")
    rows, columns = tensor.shape
    return rows, columns


def address(
    name: str,
    tensor: torch.Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    alignment: int = 4,
) -> int:
    """Checks that `tensor` is contiguous and as described, and returns its address. None gives 0."""
    if tensor is None:
        return 0
    require_tensor(name, tensor, shape, dtype, device)
    if not tensor.is_contiguous():
        raise InvalidInput(
            f"{name} must be contiguous, but {list(shape)} has strides {list(tensor.stride())}"
        )
    pointer: int = tensor.data_ptr()
    if pointer % alignment:
        raise InvalidInput(f"{name} must be aligned to {alignment} bytes, but starts at {pointer:#x}")
    return pointer


def current_stream(device: torch.device) -> int:
    if device.index is None:
        return 0
    # torch.cuda.current_stream would build a Python object in every half.
    stream: int = torch._C._cuda_getCurrentRawStream(device.index)
    return stream


def is_capturing(device: torch.device) -> bool:
    return bool(device.type == "cuda" and torch.cuda.is_current_stream_capturing())
