"""The coordinator's requests to the owners, with one method for each stage that sends any."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import ceil, isfinite

from ucda.common.data.class_map import format_groups
from ucda.common.errors import MalformedError, UserError
from ucda.common.models.segmenter import MAX_SCALE, MIN_SCALE
from ucda.common.progress import logger, track_named_progress
from ucda.common.protocol import messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.protocol.limits import Budget, list_limit_violations
from ucda.common.store import Store
from ucda.common.terminal import escape_name
from ucda.common.training.objective import compute_class_weights
from ucda.common.training.trainer import derive_seed
from ucda.server.owners.membership import Membership
from ucda.server.owners.prediction_store import STABILITY_REVISION, PredictionStore, format_scale_revision
from ucda.server.owners.required_limits import compute_required_limits
from ucda.server.owners.transport import OwnerError, RpcSequence, Transport
from ucda.server.run.image_set import ImageSet
from ucda.server.run.manifest import Manifest
from ucda.server.run.results import DescriptionResult, RefinementResult
from ucda.server.run.state import RunState

AdvanceProgress = Callable[[int], None]

# An owner that misses the Close request gets a recall later, so a long wait gains nothing.
_CLOSE_TIMEOUT_SECONDS = 60
_STABILITY_ZOOM = 1.25


class OwnerRpcClient:
    def __init__(
        self,
        transport: Transport,
        membership: Membership,
        manifest: Manifest,
        image_sets: Sequence[ImageSet],
        state: RunState,
    ) -> None:
        """`image_sets` starts with the target set."""
        self._transport = transport
        self._membership = membership
        self._records = membership.records
        self._manifest = manifest
        self._settings = manifest.settings
        self._image_sets = image_sets
        self._target = image_sets[0]
        self._image_count = sum(len(image_set.ids) for image_set in image_sets)
        self._state = state

    def _call_owners(
        self,
        title: str,
        progress_total: int,
        generate_requests: Callable[[str, AdvanceProgress], RpcSequence],
        refinement_round: int | None = None,
    ) -> None:
        """Run one request sequence for each active owner; with `refinement_round`, for each refining one."""
        membership = self._membership
        names = membership.active_names if refinement_round is None else membership.refining_names
        with (
            membership.collect_owner_errors(refinement_round) as handle_error,
            track_named_progress(title, dict.fromkeys(names, progress_total)) as advance,
        ):
            sequences = {name: generate_requests(name, partial(advance, name)) for name in names}
            self._transport.exchange_messages(sequences, handle_error)

    def describe_owners(self) -> DescriptionResult:
        """Record each owner's classes, and check that its policy allows the whole run."""
        violations: list[str] = []
        work = compute_required_limits(self._manifest, self._image_sets, refines=True)

        def generate_requests(name: str, advance: AdvanceProgress) -> RpcSequence:
            reply = yield pb.Request(describe=pb.Describe(purpose=self._manifest.purpose, work=work))
            description = reply.description
            groups = tuple(tuple(group.classes) for group in description.groups)
            class_ids = [class_id for group in groups for class_id in group]
            is_partition = len(groups) > 1 and all(groups) and len(set(class_ids)) == len(class_ids)
            if not (is_partition and max(class_ids) < len(self._manifest.classes)):
                raise MalformedError("class groups that are empty, overlap or lie outside the target's")
            record = self._records[name]
            record.groups = groups
            if self._manifest.federation:  # for a local source, the plan has already listed the matching
                logger.info(f"{name} predicts: {format_groups(groups, self._manifest.classes)}.")
            record.frozen_at = None if description.refines else 0
            record.licence = escape_name(description.licence[: messages.MAX_LICENCE_LENGTH]) or None
            record.longest_side = description.limits.longest_side
            required = compute_required_limits(self._manifest, self._image_sets, description.refines)
            violations.extend(
                f"{name}: {violation}." for violation in list_limit_violations(required, description.limits)
            )
            if self._manifest.federation and reply.HasField("budget"):
                logger.info(f"{name}'s budget: {Budget.from_message(reply.budget).format_remainder()}.")
            advance(1)

        self._call_owners("Querying owners", 1, generate_requests)
        if violations:
            lines = "\n".join(sorted(violations))
            raise UserError(
                f"The run needs more than its owners' policies allow, so no image was sent.\n{lines}\n"
                "Have the [policy] raised and run this again, or lower the settings in a new output "
                "directory (--out)."
            )
        return DescriptionResult(refining=self._membership.refining_names)

    def _read_unsent_shards(
        self, transfer_key: str, store: Store, image_ids: range, advance: AdvanceProgress
    ) -> Iterator[list[pb.Item]]:
        """Yield the shards of `store` that the owner has not acknowledged in this transfer."""
        sent_counts = self._state.sent
        advance(sent_counts.setdefault(transfer_key, 0))
        for shard in messages.split_into_shards(image_ids[sent_counts[transfer_key] :], store.get_byte_count):
            yield [pb.Item(image=image_id, data=store[image_id]) for image_id in shard]
            sent_counts[transfer_key] += len(shard)
            advance(len(shard))

    def send_images(self) -> None:
        def generate_requests(name: str, advance: AdvanceProgress) -> RpcSequence:
            for image_set in self._image_sets:
                key = f"{'validation' if image_set.kind == pb.VALIDATION else 'images'}/{name}"
                for items in self._read_unsent_shards(key, image_set.sent_images, image_set.ids, advance):
                    yield pb.Request(put_images=pb.PutImages(set=image_set.kind, images=items))

        self._call_owners("Sending images", self._image_count, generate_requests)

    def _request_logits(
        self, store: PredictionStore, image_ids: range, request: pb.Predict, advance: AdvanceProgress
    ) -> RpcSequence:
        """Send `request` for the images that `store` lacks, and store the replies."""
        request.set = store.image_set.kind
        request.logit_step = self._settings.fusion.logit_step
        request.normalise = self._settings.fusion.normalise
        requests = store.list_requests(image_ids)
        advance(len(image_ids) - sum(map(len, requests)))
        for requested_ids in requests:
            request.images[:] = requested_ids
            reply = yield pb.Request(predict=request)
            store.write_reply(requested_ids, reply.predictions)
            advance(len(requested_ids))

    def request_scale_trials(self) -> None:
        """Have each owner predict the sample at every scale that its policy allows."""
        sample_ids = self._target.sample_ids
        scale_count = len(self._manifest.trial_scales)

        def generate_requests(name: str, advance: AdvanceProgress) -> RpcSequence:
            scales = self._membership.list_allowed_scales(name)
            group_count = len(self._records[name].groups)
            advance(len(sample_ids) * (scale_count - len(scales)))
            for scale in scales:
                store = PredictionStore(self._target, name, format_scale_revision(scale), group_count)
                request = pb.Predict(views=[pb.View(scale=scale)])
                yield from self._request_logits(store, sample_ids, request, advance)

        self._call_owners("Trying scales", len(sample_ids) * scale_count, generate_requests)

    def request_stability_views(self) -> None:
        """Have each owner predict the sample at its own scale, and mirrored at a slightly different one."""
        sample_ids = self._target.sample_ids

        def generate_requests(name: str, advance: AdvanceProgress) -> RpcSequence:
            record = self._records[name]
            second_scale = record.scale * _STABILITY_ZOOM
            if (
                second_scale > MAX_SCALE
                or ceil(second_scale * self._manifest.longest_side) > record.longest_side
            ):
                second_scale = max(MIN_SCALE, record.scale / _STABILITY_ZOOM)
            views = {
                format_scale_revision(record.scale): pb.View(scale=record.scale),
                STABILITY_REVISION: pb.View(scale=second_scale, flip=True),
            }
            for revision, view in views.items():
                store = PredictionStore(self._target, name, revision, len(record.groups))
                yield from self._request_logits(store, sample_ids, pb.Predict(views=[view]), advance)

        self._call_owners("Measuring stability", 2 * len(sample_ids), generate_requests)

    def request_predictions(self, round_index: int) -> None:
        """Collect each owner's logits and prototypes after that round. Stored ones are not requested."""

        def generate_requests(name: str, advance: AdvanceProgress) -> RpcSequence:
            record = self._records[name]
            revision = record.get_revision(round_index)
            views = [
                pb.View(scale=min(MAX_SCALE, max(MIN_SCALE, record.scale * view.scale)), flip=view.flip)
                for view in self._settings.fusion.views
            ]
            if revision and not self._settings.fusion.augment_refined:
                views = views[:1]
            for image_set in self._image_sets:
                store = PredictionStore(image_set, name, revision, len(record.groups))
                request = pb.Predict(revision=revision, views=views)
                yield from self._request_logits(store, image_set.ids, request, advance)

        self._call_owners("Predicting", self._image_count, generate_requests)

    def send_supervision(self, round_index: int, supervision: Store) -> None:
        def generate_requests(name: str, advance: AdvanceProgress) -> RpcSequence:
            key = f"supervision {round_index}/{name}"
            for items in self._read_unsent_shards(key, supervision, self._target.ids, advance):
                yield pb.Request(put_supervision=pb.PutSupervision(round=round_index, supervision=items))

        self._call_owners("Sending supervision", len(self._target.ids), generate_requests, round_index)

    def request_refinement(self, round_index: int, class_frequencies: Sequence[float]) -> RefinementResult:
        """Have each owner train on that round's supervision (Eq. 9)."""
        settings = self._settings
        step_count = settings.refine.steps
        last_losses = {}

        def generate_requests(name: str, advance: AdvanceProgress) -> RpcSequence:
            step = 0  # after a resume, the first reply reports the step that the owner has reached
            while step < step_count:
                request = pb.Refine(
                    round=round_index,
                    from_step=step,
                    to_step=min(step_count, step + settings.checkpoint_steps),
                    seed=derive_seed(settings.seed, round_index, list(self._records).index(name)),
                    training=pb.Training(**settings.refine.model_dump()),
                    loss=pb.LossWeights(**settings.loss.model_dump()),
                    scale=self._records[name].scale,
                    class_weights=compute_class_weights(class_frequencies, settings.balance),
                )
                progress = (yield pb.Request(refine=request)).progress
                if not (request.to_step <= progress.step <= step_count and isfinite(progress.mean_loss)):
                    raise MalformedError("progress that does not match the request")
                advance(progress.step - step)
                step = progress.step
                last_losses[name] = round(progress.mean_loss, 4)
                total_step = (round_index - 1) * step_count + step
                self._state.record_metric(f"loss/refining {name}", total_step, progress.mean_loss)

        self._call_owners(
            f"Refining {round_index}/{settings.rounds}", step_count, generate_requests, round_index
        )
        return RefinementResult(last_loss=dict(sorted(last_losses.items())))

    def close_run(self, shares: Mapping[str, float]) -> None:
        """Have the active owners, and the excluded ones that are connected, delete the images.

        Each is told its own entry of `shares`, which are the fractions of the pseudo-labels.
        """

        def generate_requests(name: str, advance: AdvanceProgress) -> RpcSequence:
            yield pb.Request(close=pb.Close(share=shares.get(name, 0)))
            self._records[name].closed = True
            advance(1)

        def log_error(name: str, error: OwnerError) -> None:
            logger.warning(f"{name} {error}. It is asked to delete the images when it next connects.")

        transport = self._transport
        transport.refresh_nodes()
        names = [
            name
            for name, record in self._records.items()
            if not record.excluded or name in transport.online_nodes
        ]
        with track_named_progress("Closing", dict.fromkeys(names, 1)) as advance:
            sequences = {name: generate_requests(name, partial(advance, name)) for name in names}
            transport.exchange_messages(sequences, log_error, _CLOSE_TIMEOUT_SECONDS)
        if transport.is_remote:
            unconfirmed_names = [name for name, record in self._records.items() if not record.closed]
            fingerprints = [self._manifest.owners[name] for name in unconfirmed_names]
            transport.federation.recalls.add(self._manifest.id, fingerprints)
