"""Handles an owner's requests. Only replies are sent out, and an error is sent only as a failure code."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ucda.clients import audit, consent
from ucda.clients.policy import Policy, PolicyError, Quota, compute_budget
from ucda.clients.scorecard import Scorecard
from ucda.clients.source_file import Source
from ucda.clients.state import OwnerRunState, OwnerState
from ucda.clients.teacher import RequestContext, Teacher
from ucda.common.data import codec
from ucda.common.data.grid import compute_grid_size
from ucda.common.data.images import decode_image, read_encoded_size, read_stored_size
from ucda.common.errors import MalformedError, NotFiniteError, UserError, get_first_line
from ucda.common.models.device import explain_out_of_memory
from ucda.common.protocol import keys, messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.terminal import escape_name

logger = logging.getLogger("ucda.owner")


class _ProtocolVersionError(Exception):
    pass


class _FrozenTeacherError(Exception):
    pass


_FAILURE_CODES: dict[type[Exception], Any] = {
    messages.UnsignedError: pb.Failure.UNSIGNED,
    _ProtocolVersionError: pb.Failure.PROTOCOL_VERSION,
    _FrozenTeacherError: pb.Failure.DOES_NOT_REFINE,
    consent.AwaitingApprovalError: pb.Failure.AWAITING_APPROVAL,
    consent.DeclinedError: pb.Failure.DECLINED,
    consent.PausedError: pb.Failure.PAUSED,
    PolicyError: pb.Failure.POLICY,
    MalformedError: pb.Failure.BAD_REQUEST,
    ValidationError: pb.Failure.BAD_REQUEST,
    NotFiniteError: pb.Failure.NOT_FINITE,
    UserError: pb.Failure.SOURCE,
    FileNotFoundError: pb.Failure.MISSING_STATE,
    OSError: pb.Failure.STORAGE,
}


@dataclass(frozen=True)
class OwnerConfig:
    """The owner's settings in Flower's node config."""

    source: str
    state: str
    coordinator_key: str
    fingerprint: str
    """The fingerprint of the owner's key. A request addressed to another fingerprint is rejected."""
    is_local: bool = False
    """In local simulation, `keep_days` and `approve` do not apply: one user is every party."""
    device: str = "auto"


class Owner:
    def __init__(self, config: OwnerConfig) -> None:
        self.config = config
        self.state_directory = Path(config.state)
        self._teacher = Teacher(config.device)

    @property
    def has_loaded_model(self) -> bool:
        return self._teacher.has_loaded_model

    def handle_request(self, data: bytes) -> bytes:
        """Verify, execute and audit the signed request in `data`, and return the serialised reply."""
        reply = pb.Reply(protocol_version=messages.VERSION)
        audit_entry: dict[str, Any] = {"request": None, "bytes_in": len(data)}
        try:
            coordinator_key = keys.parse_public_key(self.config.coordinator_key)
            request = messages.verify_request(data, coordinator_key, self.config.fingerprint)
            reply.request_id = request.request_id[:64]
            audit_entry |= {
                "request": request.WhichOneof("body"),
                "run": request.run_id[:32],
                "id": reply.request_id,
            }
            with OwnerState.open_locked(self.state_directory) as state, explain_out_of_memory():
                reply.MergeFrom(self._dispatch_request(request, state, audit_entry))
                if request.WhichOneof("body") in ("describe", "close"):
                    with suppress(UserError):  # a Close must succeed without the source file or the usage
                        policy = Policy.from_source_file(Path(self.config.source))
                        reply.budget.CopyFrom(compute_budget(policy, state).to_message())
        except Exception as error:
            code = next(
                (code for error_type, code in _FAILURE_CODES.items() if isinstance(error, error_type)), None
            )
            # The coordinator repeats a request for as long as it waits for the owner's decision.
            if code not in (pb.Failure.AWAITING_APPROVAL, pb.Failure.PAUSED):
                logger.error(
                    "Refused %s: %s", audit_entry["request"] or "a message", error, exc_info=code is None
                )
            reply.failure.code = pb.Failure.INTERNAL if code is None else code
            audit_entry |= {
                "refused": pb.Failure.Code.Name(reply.failure.code),
                "cause": get_first_line(error)[:500],
            }
        try:
            audit.append_entry(self.state_directory, audit_entry | {"bytes_out": reply.ByteSize()})
        except OSError as error:
            logger.error(
                "Cannot write the audit log, so the reply is replaced by a STORAGE failure: %s", error
            )
            reply.failure.code = pb.Failure.STORAGE
        return reply.SerializeToString()

    def _dispatch_request(
        self, request: pb.Request, state: OwnerState, audit_entry: dict[str, Any]
    ) -> pb.Reply:
        """Execute `request`, add its image or step count to `audit_entry`, and return the reply."""
        if request.protocol_version != messages.VERSION:
            raise _ProtocolVersionError(
                messages.describe_version_mismatch(request.protocol_version, messages.VERSION)
            )
        run = state.get_run(request.run_id)
        if request.HasField("close"):  # must succeed even if the source file is missing or invalid
            self._teacher.unload_model()
            run.close_run()
            if request.close.HasField("share") and 0 <= request.close.share <= 1:
                Scorecard.load(run).model_copy(update={"share": request.close.share}).save(run)
            return pb.Reply(acknowledgement=pb.Acknowledgement())
        source = Source.read(Path(self.config.source))
        policy = source.config.policy
        if not self.config.is_local:
            state.delete_images(policy.keep_days, "keep_days")
            self._require_consent(request, run, source)
        context = RequestContext(source, run, Quota(policy, run), messages.unpack_classes(request))
        match request.WhichOneof("body"):
            case "describe":
                return pb.Reply(description=self._teacher.describe_model(context))
            case "predict":
                audit_entry["images"] = len(request.predict.images)
                return pb.Reply(predictions=self._teacher.predict_images(request.predict, context))
            case "refine" | "put_supervision" if not source.config.refines:
                raise _FrozenTeacherError("this source is a frozen teacher")
            case "refine":
                progress, audit_entry["steps"] = self._teacher.refine_model(request.refine, context)
                return pb.Reply(progress=progress)
            case "put_images":
                audit_entry["images"] = len(request.put_images.images)
                _store_images(request.put_images, run, context.quota)
            case "put_supervision":
                audit_entry["images"] = len(request.put_supervision.supervision)
                _store_supervision(request.put_supervision, run, context.quota, len(context.target_classes))
            case _:
                raise MalformedError("the request has no body")
        return pb.Reply(acknowledgement=pb.Acknowledgement())

    def _require_consent(self, request: pb.Request, run: OwnerRunState, source: Source) -> None:
        """Record what the coordinator proposes, and raise unless the owner lets this request be executed."""
        needs_approval = source.config.policy.approve
        if request.HasField("describe") or not run.consent.proposal:
            proposal = _read_proposal(request.describe, source.config.refines)
            if run.consent.record_proposal(proposal) and needs_approval:
                logger.warning(
                    "Run %s awaits your approval; `ucda node status` describes it. Its purpose: %s",
                    run.id,
                    escape_name(proposal.purpose) or "not stated",
                )
        decision = run.consent.decision
        if decision == "declined":
            self._teacher.unload_model()
            raise consent.DeclinedError("the owner declined this run")
        if consent.is_paused(self.state_directory):
            self._teacher.unload_model()
            raise consent.PausedError("the owner has paused the node")
        if needs_approval and not decision:
            raise consent.AwaitingApprovalError("the owner has not approved this run")


def _read_proposal(request: pb.Describe, refines: bool) -> consent.Proposal:
    if len(request.purpose) > messages.MAX_PURPOSE_LENGTH:
        raise MalformedError(f"a purpose of more than {messages.MAX_PURPOSE_LENGTH} characters")
    if not request.HasField("work"):
        return consent.Proposal(purpose=request.purpose)
    return consent.Proposal(
        purpose=request.purpose,
        images=request.work.images,
        predictions_per_image=request.work.predictions_per_image,
        steps=request.work.steps if refines else 0,
    )


def _store_images(request: pb.PutImages, run: OwnerRunState, quota: Quota) -> None:
    """Validate all images in `request` and charge them to `quota`, then store them."""
    messages.check_shard_ids([item.image for item in request.images])
    store = run.get_image_store(request.set)
    run.initialise_usage()
    longest_side = max(side for item in request.images for side in read_encoded_size(item.data))
    quota.admit_images(request, longest_side)
    for item in request.images:
        decode_image(item.data)
        if item.image in store and store[item.image] != item.data:
            raise MalformedError(f"image id {item.image} is already stored with different data")
    run.state.save_usage()
    for item in request.images:
        store[item.image] = item.data


def _store_supervision(
    request: pb.PutSupervision, run: OwnerRunState, quota: Quota, class_count: int
) -> None:
    """Validate all supervision in `request` and check the disk limit, then store it."""
    messages.check_shard_ids([item.image for item in request.supervision])
    for item in request.supervision:
        image_path = run.get_image_store(pb.TARGET).get_path(item.image)
        grid_size = compute_grid_size(read_stored_size(image_path))
        codec.decode_quantised_supervision(item.data, class_count, grid_size)
    run.enter_round(request.round)
    store = run.get_supervision_store(request.round)
    added_bytes = sum(len(item.data) - store.get_byte_count(item.image) for item in request.supervision)
    quota.require_limits(pb.Limits(disk_bytes=run.count_disk_bytes() + added_bytes))
    for item in request.supervision:
        store[item.image] = item.data
