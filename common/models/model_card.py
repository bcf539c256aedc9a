"""A model card in the Hugging Face format, made from a model's provenance."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from ucda.common.atomic_io import write_bytes
from ucda.common.models.provenance import Provenance

CARD_FILE = "README.md"
_MODEL_NAME = "ucda segmentation model"
_TASK = "image-segmentation"


def write_provenance_and_card(provenance: Provenance, model_directory: Path) -> None:
    provenance.save(model_directory)
    sections = [f"---\n{_build_metadata(provenance).to_yaml()}\n---", *_list_sections(provenance)]
    write_bytes(model_directory / CARD_FILE, ("\n\n".join(sections) + "\n").encode())


def _build_metadata(provenance: Provenance) -> ModelCardData:
    results = [
        EvalResult(
            task_type=_TASK,
            dataset_type="private",
            dataset_name=score.data,
            dataset_revision=score.data_digest,
            metric_type="mean_iou",
            metric_value=score.miou,
        )
        for score in provenance.scores
        if score.is_held_out
    ]
    repositories = [record.weights for record in provenance.backbones if "/" in (record.weights or "")]
    return ModelCardData(
        model_name=_MODEL_NAME,
        library_name="ucda",
        pipeline_tag=_TASK,
        tags=["semantic-segmentation"],
        base_model=list(filter(None, repositories)) or None,
        eval_results=results or None,
    )


def _list_sections(provenance: Provenance) -> list[str]:
    preprocessing = provenance.preprocessing.model_dump(exclude_none=True)
    sections = [
        f"# {_MODEL_NAME}",
        'It gives each pixel of a street scene one class. Load it with `ucda.load_model("DIRECTORY")`, '
        "or convert it with `ucda export`.",
        _format_table(
            ["property", "value"],
            [
                ["ucda version", provenance.ucda_version],
                ["run", provenance.run_id],
                ["parent runs", ", ".join(provenance.parent_run_ids) or None],
                ["unlabelled images", provenance.image_count],
                ["labelled images", provenance.labelled_count],
                ["quality check", provenance.quality_check],
                ["preprocessing", "; ".join(f"{key} {value}" for key, value in preprocessing.items())],
            ],
        ),
        "## Sources and licences",
        "The model derives from all of these, so each licence may apply to it. ucda does not verify them.",
        _format_table(
            ["backbone", "initial weights", "licence"],
            [[record.name, record.weights, record.licence or "unknown"] for record in provenance.backbones],
        ),
    ]
    if provenance.owners:
        rows = [
            [
                f"{owner.name} (excluded)" if owner.is_excluded else owner.name,
                owner.fingerprint,
                f"{owner.share:.0%}",
                owner.licence or "not declared",
            ]
            for owner in provenance.owners
        ]
        sections.append(_format_table(["owner", "fingerprint", "share of pseudo-labels", "licence"], rows))
    scores = provenance.scores
    sections.append("## Classes and scores")
    sections += [
        f"The {score.data}: {score.miou} mIoU on {score.image_count} images (digest "
        f"{score.data_digest}), whose "
        + (
            "labels were not trained on."
            if score.is_held_out
            else "labels were trained on, so it overstates accuracy."
        )
        for score in scores
    ] or ["The model has not been scored against masks."]
    class_rows = [
        [class_id, name, *(score.iou.get(name) for score in scores)]
        for class_id, name in enumerate(provenance.classes.classes)
    ]
    return [
        *sections,
        _format_table(["id", "class", *(f"IoU, {score.data}" for score in scores)], class_rows),
    ]


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([_escape_markdown(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escape_markdown(value: object) -> str:
    """Names and licences are users' text, which must not become markup."""
    text = "none" if value is None else " ".join(str(value).split())
    return re.sub(r"[\\`*_\[\]<>|&!~$]", r"\\\g<0>", text)
