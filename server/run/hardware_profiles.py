"""The default sizes and step limits of each device class."""

from dataclasses import dataclass, replace
from math import inf

from ucda.common.data.grid import Size
from ucda.common.models.device import DeviceClass


@dataclass(frozen=True)
class HardwareProfile:
    crop: Size
    refine_batch_size: int
    max_refine_steps: int
    max_distil_steps: int
    head_crop: Size
    """The crop size of a head that trains on a frozen backbone."""
    max_head_steps: int
    realtime_crop: Size
    max_realtime_steps: int
    checkpoint_steps: int
    total_tokens: float
    """The number of tokens over all frames, up to which a frozen ViT sees them at their own scale."""
    tokens_per_frame: int
    """The number of tokens in one frame, when there are too many frames for more."""
    tokens_per_tile: int
    student_images: int


_CPU_FLOAT32 = HardwareProfile(
    crop=(192, 256),
    refine_batch_size=8,
    max_refine_steps=100,
    max_distil_steps=900,
    head_crop=(96, 128),
    max_head_steps=1_200,
    realtime_crop=(128, 160),
    max_realtime_steps=4_000,
    checkpoint_steps=25,
    total_tokens=2e6,
    tokens_per_frame=1200,
    tokens_per_tile=2048,
    student_images=1_000,
)
HARDWARE_PROFILES: dict[DeviceClass, HardwareProfile] = {
    "cpu-float32": _CPU_FLOAT32,
    "cpu-bfloat16": replace(
        _CPU_FLOAT32,
        max_refine_steps=200,
        max_distil_steps=2_000,
        max_head_steps=2_400,
        checkpoint_steps=50,
        total_tokens=2.5e6,
        tokens_per_frame=2048,
        student_images=2_000,
    ),
    "cuda": HardwareProfile(
        crop=(512, 512),
        refine_batch_size=4,
        max_refine_steps=2_000,
        max_distil_steps=20_000,
        head_crop=(384, 384),
        max_head_steps=6_000,
        realtime_crop=(384, 512),
        max_realtime_steps=20_000,
        checkpoint_steps=200,
        total_tokens=inf,
        tokens_per_frame=8192,
        tokens_per_tile=8192,
        student_images=50_000,
    ),
}
