"""The mapping from a model's classes to the target classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.data.classes import ClassSet, normalise_name
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError, format_suggestion

Groups = tuple[tuple[int, ...], ...]
"""The target class ids of each channel of a model's merged logits, with the most typical class first."""


def build_membership_matrix(groups: Groups, class_count: int) -> Tensor:
    """Return a (groups, classes) matrix that is 1 where the group contains the class, and 0 elsewhere."""
    matrix = torch.zeros(len(groups), class_count)
    for group_index, group in enumerate(groups):
        matrix[group_index, list(group)] = 1
    return matrix


def find_common_partition(first: Groups, second: Groups) -> tuple[list[int | None], list[int | None]]:
    """Merge the classes that either model groups together, and return each group's merged class.

    A merged class has the lowest id of its members. It is None for a group that the other model lacks.
    """
    merged_ids = {class_id: class_id for group in (*first, *second) for class_id in group}
    for group in (*first, *second):
        ids_to_merge = {merged_ids[class_id] for class_id in group}
        merged_ids = {
            class_id: min(ids_to_merge) if merged_id in ids_to_merge else merged_id
            for class_id, merged_id in merged_ids.items()
        }
    shared_ids = set(chain(*first)) & set(chain(*second))

    def list_merged_ids(groups: Groups) -> list[int | None]:
        return [merged_ids[group[0]] if shared_ids.intersection(group) else None for group in groups]

    return list_merged_ids(first), list_merged_ids(second)


def format_groups(groups: Groups, classes: ClassSet) -> str:
    return ", ".join(" or ".join(classes.classes[class_id] for class_id in group) for group in groups)


def list_taught_classes(groups_by_owner: Sequence[Groups]) -> list[int]:
    """Return the class ids of single-class groups, and the first id of each group that has none of them."""
    groups = [group for owner_groups in groups_by_owner for group in owner_groups]
    singleton_ids = {group[0] for group in groups if len(group) == 1}
    return sorted(singleton_ids | {group[0] for group in groups if singleton_ids.isdisjoint(group)})


IGNORE = "ignore"
NO_CLASS = "no class"
"""The name of the background of a model with sigmoid outputs, unless its owner names it."""


@dataclass(frozen=True)
class _Match:
    """The target classes of one model class."""

    class_ids: list[int]
    member_ids: list[int]
    """The target classes of the names that the model's class set merges into this class."""


@dataclass(frozen=True)
class ClassMap:
    groups: Groups
    """The target class ids of each merged channel."""
    channels: tuple[tuple[int, ...], ...]
    """The model's channels that each group sums."""
    ignored: tuple[int, ...] = ()
    """The model's channels that map to no target class."""
    background: int | None = None
    """The model's channel that stands for all the target classes that it does not know."""

    @classmethod
    def match_classes(
        cls,
        model_classes: ClassSet,
        target_classes: ClassSet,
        mapping: Mapping[str, Sequence[str]] | None = None,
        background_channel: int | None = None,
    ) -> "ClassMap":
        """Match each model class by `mapping` (model class → target classes, or "ignore"), else by name.

        If neither matches the class of `background_channel`, it gets the target classes that no other has.
        """
        normalised_mapping = {normalise_name(name): names for name, names in (mapping or {}).items()}
        matches: dict[int, _Match] = {}
        ignored_channels = []
        background = None
        for channel, name in enumerate(model_classes.classes):
            mapped_names = normalised_mapping.get(normalise_name(name))
            if mapped_names:
                is_ignored = [normalise_name(mapped_name) for mapped_name in mapped_names] == [IGNORE]
            else:
                is_ignored = target_classes.is_left_out(name)
            if is_ignored:
                ignored_channels.append(channel)
            elif (
                channel == background_channel
                and mapped_names is None
                and (name == NO_CLASS or not target_classes.find_ids(name))
            ):
                background = channel
            elif mapped_names is None:
                matches[channel] = _match_by_name(name, model_classes, target_classes)
            else:
                matches[channel] = _Match(_match_by_mapping(name, mapped_names, target_classes), [])
        match_counts = Counter(
            class_id for match in matches.values() for class_id in {*match.class_ids, *match.member_ids}
        )
        entries: list[tuple[list[int], list[int]]] = []  # (target class ids, model channels)
        for channel, match in matches.items():
            # A member must not link two model classes: "wall" in "building" would join building and pole.
            class_ids = match.class_ids + [
                class_id for class_id in match.member_ids if match_counts[class_id] == 1
            ]
            # Overlapping groups are indistinguishable, so they are merged.
            overlapping = [entry for entry in entries if set(entry[0]) & set(class_ids)]
            entries = [entry for entry in entries if entry not in overlapping]
            class_ids = [class_id for group, _ in overlapping for class_id in group] + class_ids
            channels = [member for _, members in overlapping for member in members] + [channel]
            entries.append((list(dict.fromkeys(class_ids)), channels))
        if background is not None:
            known_ids = {class_id for group, _ in entries for class_id in group}
            if other_ids := [index for index in range(len(target_classes)) if index not in known_ids]:
                entries.append((other_ids, [background]))
            else:
                ignored_channels.append(background)
            if len(other_ids) == 1 and target_classes.classes[other_ids[0]] != NO_CLASS:
                background = None  # it is that one class
        if len(entries) < 2:
            raise UserError("the model distinguishes fewer than two target classes. Check its classes.")
        entries.sort()
        groups = tuple(tuple(group) for group, _ in entries)
        group_channels = tuple(tuple(members) for _, members in entries)
        return cls(groups, group_channels, tuple(ignored_channels), background)

    def describe_matching(self, model_classes: ClassSet, target_classes: ClassSet) -> str:
        """Describe the groups and the ignored classes. Classes that only match their own name are counted."""
        separate_count = sum(len(group) == 1 for group in self.groups)
        parts = [f"it predicts {separate_count} of the {len(target_classes)} classes separately"]
        for group, channels in zip(self.groups, self.channels, strict=True):
            model_names = ", ".join(model_classes.classes[channel] for channel in sorted(channels))
            target_names = format_groups((group,), target_classes)
            if normalise_name(model_names) != normalise_name(target_names):
                parts.append(f"{model_names} → {target_names}")
        if self.ignored:
            parts.append(
                f"{', '.join(model_classes.classes[channel] for channel in self.ignored)} → {IGNORE}"
            )
        known_ids = {class_id for group in self.groups for class_id in group}
        if unknown := [name for index, name in enumerate(target_classes.classes) if index not in known_ids]:
            parts.append(f"it lacks {', '.join(unknown)}")
        return "; ".join(parts)

    def merge_logits(self, logits: Tensor) -> Tensor:
        """Merge logits (..., model classes, h, w) into (..., groups, h, w) by summing the probabilities."""
        if self.channels == tuple((channel,) for channel in range(logits.shape[-3])):
            return logits
        planes = logits.unbind(-3)
        merged_planes = [
            torch.stack([planes[channel] for channel in channels]).logsumexp(0)
            if len(channels) > 1
            else planes[channels[0]]
            for channels in self.channels
        ]
        return torch.stack(merged_planes, -3)

    def find_abstentions(self, logits: Tensor, merged_logits: Tensor) -> Tensor:
        """Return a bool mask (..., h, w) of where an ignored channel's logit exceeds every group's."""
        if not self.ignored:
            return torch.zeros_like(merged_logits[..., 0, :, :], dtype=torch.bool)
        return logits[..., self.ignored, :, :].amax(-3) > merged_logits.amax(-3)

    def build_id_table(self) -> Tensor:
        """Return a lookup table from model class id to target class id, for a model that outputs only ids."""
        table = torch.full((VOID + 1,), VOID, dtype=torch.uint8)
        for group, channels in zip(self.groups, self.channels, strict=True):
            table[list(channels)] = group[0]
        return table

    def compute_class_ids(self, logits: Tensor) -> Tensor:
        """Return target class ids (..., h, w) uint8: the top group's first class, or VOID if it is none."""
        merged_logits = self.merge_logits(logits)
        group_ids = [
            VOID if channels == (self.background,) else group[0]
            for group, channels in zip(self.groups, self.channels, strict=True)
        ]
        first_ids = torch.tensor(group_ids, dtype=torch.uint8, device=logits.device)
        class_ids = first_ids[compute_argmax_uint8(merged_logits, -3).int()]
        return class_ids.masked_fill(self.find_abstentions(logits, merged_logits), VOID)


def _match_by_name(name: str, model_classes: ClassSet, target_classes: ClassSet) -> _Match:
    members = model_classes.list_members(name)
    member_ids = [class_id for member in members for class_id in target_classes.find_ids(member)]
    if member_ids:
        return _Match(target_classes.find_ids(name) or member_ids, member_ids)
    hint = format_suggestion(name, target_classes.list_all_names())
    raise UserError(
        f"the model's class '{name}' matches no target class.{hint}"
        f' Map it to one, or to "{IGNORE}", in the [class_map] table of a source file.'
    )


def _match_by_mapping(name: str, mapped_names: Sequence[str], target_classes: ClassSet) -> list[int]:
    for mapped_name in mapped_names:
        if not target_classes.find_ids(mapped_name):
            hint = format_suggestion(mapped_name, [*target_classes.list_all_names(), IGNORE])
            raise UserError(f"class_map maps '{name}' to '{mapped_name}', which is not a target class.{hint}")
    return [class_id for mapped_name in mapped_names for class_id in target_classes.find_ids(mapped_name)]
