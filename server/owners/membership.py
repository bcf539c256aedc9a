"""The owners that take part in a run, their exclusion, and the quorum."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import ceil

from ucda.common.data.class_map import Groups, list_taught_classes
from ucda.common.errors import UserError
from ucda.common.progress import logger
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.server.owners.transport import OwnerError
from ucda.server.run.manifest import Manifest
from ucda.server.run.settings import OwnerSettings
from ucda.server.run.state import OwnerRecord

_RESUME_REMEDY = "Once that is fixed, the same command resumes the run."
_MISSING_STATE_REMEDY = (
    "An owner cannot rejoin a run whose files it has deleted. "
    "Lower owners.minimum, or use a new output directory (--out)."
)
_DECLINED_REMEDY = (
    "Lower owners.minimum and run this again, or use a new output directory (--out) with --owner."
)


class Membership:
    def __init__(
        self,
        records: dict[str, OwnerRecord],
        manifest: Manifest,
        read_owner_settings: Callable[[], OwnerSettings],
    ) -> None:
        """`records` is the run state's table, which this object fills and updates in place."""
        self.records = records
        self._manifest = manifest
        self._read_owner_settings = read_owner_settings
        # Sorted by name, so that the order of arrival cannot change a result.
        for name in sorted(manifest.owners):
            records.setdefault(name, OwnerRecord())

    @property
    def active_names(self) -> list[str]:
        return [name for name, record in self.records.items() if not record.excluded]

    @property
    def refining_names(self) -> list[str]:
        return [name for name in self.active_names if self.records[name].frozen_at is None]

    @property
    def active_groups(self) -> dict[str, Groups]:
        return {name: self.records[name].groups for name in self.active_names}

    @property
    def taught_class_ids(self) -> list[int]:
        return list_taught_classes(list(self.active_groups.values()))

    def list_allowed_scales(self, name: str) -> list[float]:
        """Return the trial scales at which every view stays within the owner's `longest_side`.

        A run on new frames tries only the scale that its predecessor chose.
        """
        view_scale = max(1, *(view.scale for view in self._manifest.settings.fusion.views))
        side = self._manifest.longest_side
        scales = [
            scale
            for scale in self._manifest.trial_scales
            if scale <= 1 or ceil(scale * view_scale * side) <= self.records[name].longest_side
        ]
        earlier_scale = self._manifest.predecessor.scales.get(name) if self._manifest.predecessor else None
        return [scale for scale in scales if scale == earlier_scale] or scales

    @contextmanager
    def collect_owner_errors(
        self, round_index: int | None = None
    ) -> Iterator[Callable[[str, OwnerError], None]]:
        """Yield the error handler for one stage. `round_index` is the round that an owner may decline.

        Owners are excluded only if the stage completes, because the cause may be at the coordinator.
        """
        reasons: dict[str, str] = {}
        remedy = _RESUME_REMEDY

        def handle_error(name: str, error: OwnerError) -> None:
            nonlocal remedy
            if round_index is not None and error.code == pb.Failure.DOES_NOT_REFINE:
                logger.warning(f"{name} no longer refines, and continues as a frozen teacher.")
                self.records[name].frozen_at = round_index - 1
                return
            reasons[name] = str(error)
            if error.code == pb.Failure.MISSING_STATE:
                remedy = _MISSING_STATE_REMEDY
            if error.code == pb.Failure.DECLINED:
                remedy = _DECLINED_REMEDY
            self._require_quorum(reasons, error.is_invalid_reply, remedy)

        self._require_quorum({})
        yield handle_error
        self.exclude_owners(reasons)

    def exclude_owners(self, reasons: Mapping[str, str]) -> None:
        """Each reason is a clause whose subject is the owner."""
        self._require_quorum(reasons)
        for name, reason in reasons.items():
            logger.warning(f"Excluding {name}, which {reason}.")
            self.records[name].excluded = f"It {reason}."

    def _get_quorum(self, is_invalid_reply: bool) -> int:
        if minimum := self._read_owner_settings().minimum:
            return minimum
        owner_count = len(self._manifest.owners)
        if self._manifest.federation:
            return owner_count // 2 + 1
        # In local simulation the user can fix any other error, such as a full disk.
        return 1 if is_invalid_reply and self._manifest.settings.fusion.screen else owner_count

    def _require_quorum(
        self, reasons: Mapping[str, str], is_invalid_reply: bool = True, remedy: str = _RESUME_REMEDY
    ) -> None:
        remaining_count = len(self.active_names) - len(reasons)
        quorum = self._get_quorum(is_invalid_reply)
        if remaining_count < quorum:
            lines = [f"The owner '{name}' {reason}." for name, reason in reasons.items()]
            lines.append(
                f"That leaves {remaining_count} of the {quorum} owners that the run needs (owners.minimum)."
            )
            raise UserError("\n".join([*lines, remedy]))
