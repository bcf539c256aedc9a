"""The resource limits that an owner sets, and the quota that remains for a run."""

import time
from datetime import UTC, datetime
from math import ceil, inf
from pathlib import Path

from pydantic import Field

from ucda.clients.state import SECONDS_PER_DAY, OwnerRunState, OwnerState
from ucda.common.config import Config, read_toml
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.protocol.limits import Budget, list_limit_violations


class Policy(Config):
    refine: bool = True
    """If false, the owner participates as a frozen teacher."""
    approve: bool = False
    """If true, a run gets no work and sends no frame until the owner approves it."""
    images_per_run: int = Field(5_000, ge=0, lt=2**32)
    images_total: int = Field(20_000, ge=0, lt=2**63)
    """The maximum image count, summed over all runs within `renew_days`."""
    longest_side: int = Field(2048, ge=16, lt=2**32)
    """The maximum side of an image in pixels, after any upscaling that the coordinator requests."""
    logit_step: float = Field(0.05, gt=0, le=1)
    """The minimum quantisation step of the logits, as a fraction of their deviation across classes."""
    predictions_per_image: int = Field(20, ge=0, lt=2**32)
    steps_per_run: int = Field(20_000, ge=0, lt=2**63)
    steps_total: int = Field(200_000, ge=0, lt=2**63)
    renew_days: float | None = Field(None, gt=0, le=36_500)
    """A closed run stops counting towards the two totals this many days after it started. None is never."""
    batch_pixels: int = Field(2**22, ge=0, lt=2**63)
    """The maximum of batch size × crop area, which determines the memory use of refinement."""
    disk_gb: float = Field(50, ge=0, le=10**9)
    """The maximum disk space for the images, supervision, checkpoints and refined models of all runs."""
    keep_days: float = Field(14, gt=0, le=36_500)
    """The images of a run that is still open are deleted this many days after the first one arrived."""

    @classmethod
    def from_source_file(cls, source_file: Path) -> "Policy":
        """Read the [policy] table of `source_file` without importing the model's libraries."""
        return cls.parse(read_toml(source_file).get("policy", {}), f"{source_file}: policy")


class PolicyError(Exception):
    """A request exceeds one of the owner's limits."""


def compute_budget(policy: Policy, state: OwnerState, excluded_run_id: str | None = None) -> Budget:
    """An open run always counts, so that no run can outlast its charge."""
    period_seconds = (policy.renew_days or inf) * SECONDS_PER_DAY
    period_start = time.time() - period_seconds
    usages = [
        usage
        for run_id, usage in state.usage.items()
        if run_id != excluded_run_id and (usage.started > period_start or not usage.closed)
    ]
    start_times = [usage.started for usage in usages if usage.image_count and usage.started > period_start]
    renewal_time = min(start_times, default=inf) + period_seconds
    return Budget(
        images_left=max(0, policy.images_total - sum(usage.image_count for usage in usages)),
        steps_left=max(0, policy.steps_total - sum(usage.step_count for usage in usages)),
        renews_at=datetime.fromtimestamp(renewal_time, UTC) if renewal_time < inf else None,
    )


class Quota:
    """Enforces a policy on one run. Usage is a high-water mark, so a retried request is not charged twice."""

    def __init__(self, policy: Policy, run: OwnerRunState) -> None:
        self.policy = policy
        self.run = run

    def compute_limits(self, reserved_disk_bytes: int = 0) -> pb.Limits:
        """Return this run's limits, after subtracting the other runs' usage and `reserved_disk_bytes`."""
        policy = self.policy
        state = self.run.state
        budget = compute_budget(policy, state, self.run.id)
        used_disk_bytes = sum(
            state.get_run(run_id).count_disk_bytes() for run_id in state.usage if run_id != self.run.id
        )
        limits = pb.Limits(
            images=min(policy.images_per_run, budget.images_left),
            longest_side=policy.longest_side,
            logit_step=policy.logit_step,
            predictions_per_image=policy.predictions_per_image,
            steps=min(policy.steps_per_run, budget.steps_left),
            batch_pixels=policy.batch_pixels,
            disk_bytes=max(0, int(policy.disk_gb * 10**9) - used_disk_bytes - reserved_disk_bytes),
        )
        if policy.approve and (proposal := self.run.consent.proposal):
            for name, amount in proposal.model_dump(exclude={"purpose"}, exclude_none=True).items():
                setattr(limits, name, min(amount, getattr(limits, name)))
        return limits

    def require_limits(self, required_limits: pb.Limits, reserved_disk_bytes: int = 0) -> None:
        """Raise PolicyError if `required_limits` exceed this run's limits."""
        if violations := list_limit_violations(required_limits, self.compute_limits(reserved_disk_bytes)):
            raise PolicyError("; ".join(violations))

    def admit_images(self, request: pb.PutImages, longest_side: int) -> None:
        """Add the images in `request` to the run's usage, and raise PolicyError if that exceeds a limit."""
        usage = self.run.usage
        store = self.run.get_image_store(request.set)
        image_count = max(usage.images.get(request.set, 0), *(item.image + 1 for item in request.images))
        usage.images[request.set] = image_count
        added_bytes = sum(len(item.data) for item in request.images if item.image not in store)
        disk_bytes = self.run.count_disk_bytes() + added_bytes
        self.require_limits(
            pb.Limits(images=usage.image_count, longest_side=longest_side, disk_bytes=disk_bytes)
        )

    def admit_predictions(self, request: pb.Predict, longest_side: int) -> None:
        """Add the predictions in `request` to the run's usage, and raise PolicyError if that exceeds a limit.

        Each variant counts, because averaging many differently quantised logits would undo the quantisation.
        """
        views = [(view.scale, view.flip) for view in request.views]
        variant = f"{request.revision} {request.logit_step} {request.normalise} {views}"
        images_by_variant = self.run.usage.predictions
        image_keys = [(request.set, image_id) for image_id in request.images]
        images_by_variant.setdefault(variant, set()).update(image_keys)
        max_variant_count = max(
            sum(key in variant_keys for variant_keys in images_by_variant.values()) for key in image_keys
        )
        scaled_side = ceil(longest_side * max(view.scale for view in request.views))
        self.require_limits(
            pb.Limits(
                longest_side=scaled_side,
                logit_step=request.logit_step,
                predictions_per_image=max_variant_count,
            )
        )

    def admit_steps(self, request: pb.Refine, longest_side: int, reserved_disk_bytes: int) -> None:
        """Add the steps in `request` to the run's usage, and raise PolicyError if that exceeds a limit."""
        usage = self.run.usage
        crop_height, crop_width = request.training.crop
        usage.steps[request.round] = max(usage.steps.get(request.round, 0), request.to_step)
        batch_pixels = request.training.batch_size * crop_height * crop_width
        required_limits = pb.Limits(
            steps=usage.step_count, batch_pixels=batch_pixels, disk_bytes=self.run.count_data_bytes()
        )
        required_limits.longest_side = ceil(longest_side * request.scale)
        self.require_limits(required_limits, reserved_disk_bytes)
