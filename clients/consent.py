"""What an owner has decided: on each run that the coordinator proposes, and on pausing its node.

These files are written without the state's lock, so that a decision never waits for a long request.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ucda.clients.audit import append_entry
from ucda.common.atomic_io import write_bytes
from ucda.common.errors import UserError

_PROPOSAL_FILE = "proposal.json"
_DECISION_FILE = "decision.json"
_PAUSE_FILE = "paused"


class AwaitingApprovalError(Exception):
    pass


class DeclinedError(Exception):
    pass


class PausedError(Exception):
    pass


class Proposal(BaseModel):
    """What the coordinator asks for in one run. An amount is None if it stated none."""

    purpose: str = ""
    images: int | None = None
    predictions_per_image: int | None = None
    steps: int | None = None


class _Decision(BaseModel):
    is_approved: bool
    proposal: Proposal
    """An approval covers only this."""


def _read_record[Record: BaseModel](record_type: type[Record], path: Path) -> Record | None:
    try:
        return record_type.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError:
        raise UserError(f"{path}: damaged. Delete it, and decide on that run again.") from None


class RunConsent:
    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory

    @property
    def proposal(self) -> Proposal | None:
        return _read_record(Proposal, self._directory / _PROPOSAL_FILE)

    @property
    def decision(self) -> Literal["approved", "declined"] | None:
        """A refusal is final. An approval lapses if the proposal changes."""
        decision = _read_record(_Decision, self._directory / _DECISION_FILE)
        if decision and not decision.is_approved:
            return "declined"
        return "approved" if decision and decision.proposal == self.proposal else None

    def record_proposal(self, proposal: Proposal) -> bool:
        """Store and audit `proposal`, and return whether it differs from the stored one."""
        if proposal == self.proposal:
            return False
        write_bytes(self._directory / _PROPOSAL_FILE, proposal.model_dump_json().encode())
        append_entry(self._directory.parent, {"run": self._directory.name, "proposal": proposal.model_dump()})
        return True

    def record_decision(self, is_approved: bool) -> None:
        decision = _Decision(is_approved=is_approved, proposal=self.proposal or Proposal())
        entry = {"run": self._directory.name, "decision": "approve" if is_approved else "decline"}
        append_entry(self._directory.parent, entry | {"proposal": decision.proposal.model_dump()})
        write_bytes(self._directory / _DECISION_FILE, decision.model_dump_json().encode())


def list_proposed_runs(state_directory: Path) -> list[str]:
    """Return the ids of the runs that have a proposal, oldest first."""
    paths = sorted(state_directory.glob(f"*/{_PROPOSAL_FILE}"), key=lambda path: path.stat().st_mtime)
    return [path.parent.name for path in paths]


def is_paused(state_directory: Path) -> bool:
    return (state_directory / _PAUSE_FILE).exists()


def set_paused(state_directory: Path, paused: bool) -> None:
    append_entry(state_directory, {"decision": "pause" if paused else "resume"})
    if paused:
        write_bytes(state_directory / _PAUSE_FILE, b"")
    else:
        (state_directory / _PAUSE_FILE).unlink(missing_ok=True)
