"""Checking a run against an owner's limits: by the coordinator before it, and by the owner during it."""

from datetime import UTC, datetime

from pydantic import BaseModel

from ucda.common.protocol.generated import federation_pb2 as pb

# Maps each upper bound in `pb.Limits` to its unit and to the keys of the owner's [policy] that set it.
_UPPER_BOUNDS = {
    "images": ("images", "images_per_run, images_total"),
    "longest_side": ("pixels on the longer side", "longest_side"),
    "predictions_per_image": ("predictions of each image", "predictions_per_image"),
    "steps": ("refinement steps", "steps_per_run, steps_total"),
    "batch_pixels": ("pixels in a training batch", "batch_pixels"),
    "disk_bytes": ("bytes of disk", "disk_gb"),
}
_MAX_TIMESTAMP = 2**35


class Budget(BaseModel):
    """What an owner's `images_total` and `steps_total` leave for further runs."""

    images_left: int
    steps_left: int
    renews_at: datetime | None
    """When a past run next stops counting. None if none will."""

    @classmethod
    def from_message(cls, message: pb.Budget) -> "Budget":
        renews_at = (
            datetime.fromtimestamp(min(message.renews_at, _MAX_TIMESTAMP), UTC) if message.renews_at else None
        )
        return cls(images_left=message.images_left, steps_left=message.steps_left, renews_at=renews_at)

    def to_message(self) -> pb.Budget:
        renews_at = round(self.renews_at.timestamp()) if self.renews_at else 0
        return pb.Budget(images_left=self.images_left, steps_left=self.steps_left, renews_at=renews_at)

    def format_remainder(self) -> str:
        renewal = f"it renews from {format_time(self.renews_at)}" if self.renews_at else "no renewal is due"
        return f"{self.images_left:,} images and {self.steps_left:,} steps are left, and {renewal}"


def format_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def list_limit_violations(required: pb.Limits, allowed: pb.Limits) -> list[str]:
    """Return one message for each field of `required` that `allowed` does not permit."""
    violations = [
        f"{getattr(required, field):,} {unit} are needed, and {getattr(allowed, field):,} allowed "
        f"({policy_keys})"
        for field, (unit, policy_keys) in _UPPER_BOUNDS.items()
        if getattr(required, field) > getattr(allowed, field)
    ]
    if required.logit_step and not required.logit_step >= allowed.logit_step:  # `not >=` also rejects NaN
        violations.append(
            f"a logit step of {required.logit_step:g} is needed, and the minimum allowed is "
            f"{allowed.logit_step:g} (logit_step)"
        )
    return violations
