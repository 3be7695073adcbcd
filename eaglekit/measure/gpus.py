"""GPUs by their data sheets, and how many of them a target is taken to be served on."""

import re
from dataclasses import dataclass

from eaglekit.drafters.spec.cost import ModelCost
from eaglekit.findings import Code, EaglekitError

DEFAULT_GPU = "h100"
_USABLE_MEMORY = 0.9  # the engines' default, near enough
_MOST_FOR_WEIGHTS = 0.85  # of that, so that a cache has room


@dataclass(frozen=True, slots=True)
class DataSheet:
    title: str
    gigabytes: float
    terabytes_per_second: float
    teraflops: float  # dense, in 16 bits with float32 sums
    link_gigabytes_per_second: float  # to the other GPUs, one way
    has_fp8: bool = True


GPUS = {
    "h100": DataSheet("H100", 80, 3.35, 989, 450),
    "h100-pcie": DataSheet("H100 PCIe", 80, 2.0, 756, 64),
    "h100-nvl": DataSheet("H100 NVL", 94, 3.9, 835, 300),
    "h800": DataSheet("H800", 80, 3.35, 989, 200),
    "h200": DataSheet("H200", 141, 4.8, 989, 450),
    "h200-nvl": DataSheet("H200 NVL", 141, 4.8, 835, 450),
    "gh200": DataSheet("GH200", 96, 4.0, 989, 450),
    "h20": DataSheet("H20", 96, 4.0, 148, 450),
    "h20-3e": DataSheet("H20-3e", 141, 4.8, 148, 450),
    "b200": DataSheet("B200", 180, 8.0, 2250, 900),
    "b300": DataSheet("B300", 270, 8.0, 2250, 900),
    "gb200": DataSheet("GB200", 186, 8.0, 2500, 900),
    "gb300": DataSheet("GB300", 279, 8.0, 2500, 900),
    "a100": DataSheet("A100 80GB", 80, 2.04, 312, 300, has_fp8=False),
    "a100-pcie": DataSheet("A100 80GB PCIe", 80, 1.94, 312, 32, has_fp8=False),
    "a100-40gb": DataSheet("A100 40GB", 40, 1.56, 312, 300, has_fp8=False),
    "a800": DataSheet("A800", 80, 2.04, 312, 200, has_fp8=False),
    "a40": DataSheet("A40", 48, 0.696, 150, 32, has_fp8=False),
    "a10": DataSheet("A10", 24, 0.6, 125, 32, has_fp8=False),
    "a10g": DataSheet("A10G", 24, 0.6, 70, 32, has_fp8=False),
    "l40s": DataSheet("L40S", 48, 0.864, 362, 32),
    "l40": DataSheet("L40", 48, 0.864, 181, 32),
    "l20": DataSheet("L20", 48, 0.864, 120, 32),
    "l4": DataSheet("L4", 24, 0.3, 121, 32),
    "rtx3090": DataSheet("RTX 3090", 24, 0.936, 71, 32, has_fp8=False),
    "rtx4090": DataSheet("RTX 4090", 24, 1.01, 165, 32),
    "rtx5090": DataSheet("RTX 5090", 32, 1.79, 210, 64),
    "rtx-a6000": DataSheet("RTX A6000", 48, 0.768, 155, 32, has_fp8=False),
    "rtx-pro-6000": DataSheet("RTX PRO 6000", 96, 1.79, 504, 64),
    "mi300x": DataSheet("MI300X", 192, 5.3, 1307, 448),
    "mi325x": DataSheet("MI325X", 256, 6.0, 1307, 448),
    "mi355x": DataSheet("MI355X", 288, 8.0, 2500, 538),
}
# Words of a product's full name that set it apart from no other here.
_IDLE_WORDS = re.compile(r"nvidia|amd|geforce|instinct|blackwell|rtx|sxm\d?|hbm\de?|[^a-z0-9]")


@dataclass(frozen=True, slots=True)
class Hardware:
    sheet: DataSheet
    tensor_parallel: int

    @property
    def gpu(self) -> str:
        return self.sheet.title

    @property
    def usable_bytes(self) -> float:
        """On all its GPUs. A data sheet's gigabytes of memory are binary."""
        return self.tensor_parallel * self.sheet.gigabytes * 2**30 * _USABLE_MEMORY


def _spellings(name: str, sheet: DataSheet) -> set[str]:
    plain, memory = _IDLE_WORDS.sub("", name), f"{sheet.gigabytes:g}gb"
    return {plain, plain + memory, _IDLE_WORDS.sub("", sheet.title.lower())}


def _data_sheet(gpu: str) -> DataSheet:
    spelling = _IDLE_WORDS.sub("", gpu.lower())
    for name, sheet in GPUS.items():
        if spelling in _spellings(name, sheet):
            return sheet
    fix = f"Choose the nearest of: {', '.join(GPUS)}."
    raise EaglekitError(Code.BAD_OPTION, f"eaglekit has no data sheet for the GPU {gpu!r:.60}.", fix)


def choose_hardware(target: ModelCost, gpu: str | None, tensor_parallel: int | None) -> Hardware:
    """By default an H100, and the fewest GPUs, as a power of two, that hold the target with room for a cache."""
    sheet = _data_sheet(DEFAULT_GPU if gpu is None else gpu)
    if tensor_parallel is not None:
        if tensor_parallel < 1:
            message = f"--tensor-parallel is {tensor_parallel}, but counts the GPUs that serve the target."
            raise EaglekitError(Code.BAD_OPTION, message, "Give 1 or more.")
        return Hardware(sheet, tensor_parallel)
    count = 1
    while target.weight_bytes > _MOST_FOR_WEIGHTS * Hardware(sheet, count).usable_bytes:
        count *= 2
    return Hardware(sheet, count)
