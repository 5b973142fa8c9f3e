"""Which devices Spectre runs on, and what each generation of GPU can do."""

import torch

from spectre.errors import NeedsVllm, SetupError

# The compute capabilities for which the tests compile the kernels. Older GPUs have no bfloat16,
# and too little shared memory for attention.
SUPPORTED_GPUS = ((8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1))


def find_device(name: str) -> torch.device:
    """The device that --device names. It takes no GPU memory, so any process may ask."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or not (name == kind or number.isdecimal()):
        raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if (index := int(number or 0)) >= torch.cuda.device_count():
        raise SetupError(f"--device {name}: torch sees {torch.cuda.device_count()} CUDA devices")
    device = torch.device(kind, index)
    # torch presents an AMD GPU as a CUDA one, with a compute capability that means nothing here.
    if torch.version.hip or capability(device) not in SUPPORTED_GPUS:
        supported = ", ".join(f"{major}.{minor}" for major, minor in SUPPORTED_GPUS)
        raise NeedsVllm(
            f"The GPU {torch.cuda.get_device_name(device)} is not supported. Spectre's engine runs "
            f"on NVIDIA's compute capabilities {supported}, or with --device cpu"
        )
    return device


def capability(device: torch.device) -> tuple[int, int]:
    """A CPU, on which the tests interpret the kernels, has none of a GPU's features."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def is_hopper(device: torch.device) -> bool:
    """A Blackwell for data centres counts too, because it has as much shared memory."""
    return capability(device)[0] in (9, 10)


def has_fp8_casts(device: torch.device) -> bool:
    return device.type == "cpu" or capability(device) >= (8, 9)


def has_warp_groups(device: torch.device) -> bool:
    """Whether groups of four warps multiply asynchronously. Blackwell has other instructions."""
    return capability(device) == (9, 0)


def multiprocessors(device: torch.device) -> int:
    """The interpreter on a CPU is slow, so it gets few."""
    is_gpu = device.type == "cuda"
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if is_gpu else 4


def has_block_scaled_gemm(device: torch.device) -> bool:
    """Whether PyTorch can multiply FP8 weights that have a scale for each block."""
    return capability(device) == (9, 0)
