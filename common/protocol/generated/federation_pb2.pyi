from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ImageSet(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TARGET: _ClassVar[ImageSet]
    VALIDATION: _ClassVar[ImageSet]
TARGET: ImageSet
VALIDATION: ImageSet

class SignedRequest(_message.Message):
    __slots__ = ("request", "signature")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    request: bytes
    signature: bytes
    def __init__(self, request: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("protocol_version", "request_id", "run_id", "classes", "recipient", "left_out_classes", "describe", "put_images", "predict", "put_supervision", "refine", "close")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    RECIPIENT_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_CLASSES_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    PUT_IMAGES_FIELD_NUMBER: _ClassVar[int]
    PREDICT_FIELD_NUMBER: _ClassVar[int]
    PUT_SUPERVISION_FIELD_NUMBER: _ClassVar[int]
    REFINE_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    request_id: str
    run_id: str
    classes: _containers.RepeatedCompositeFieldContainer[TargetClass]
    recipient: str
    left_out_classes: _containers.RepeatedScalarFieldContainer[str]
    describe: Describe
    put_images: PutImages
    predict: Predict
    put_supervision: PutSupervision
    refine: Refine
    close: Close
    def __init__(self, protocol_version: _Optional[int] = ..., request_id: _Optional[str] = ..., run_id: _Optional[str] = ..., classes: _Optional[_Iterable[_Union[TargetClass, _Mapping]]] = ..., recipient: _Optional[str] = ..., left_out_classes: _Optional[_Iterable[str]] = ..., describe: _Optional[_Union[Describe, _Mapping]] = ..., put_images: _Optional[_Union[PutImages, _Mapping]] = ..., predict: _Optional[_Union[Predict, _Mapping]] = ..., put_supervision: _Optional[_Union[PutSupervision, _Mapping]] = ..., refine: _Optional[_Union[Refine, _Mapping]] = ..., close: _Optional[_Union[Close, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("protocol_version", "request_id", "budget", "description", "acknowledgement", "predictions", "progress", "failure")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGEMENT_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    request_id: str
    budget: Budget
    description: Description
    acknowledgement: Acknowledgement
    predictions: Predictions
    progress: Progress
    failure: Failure
    def __init__(self, protocol_version: _Optional[int] = ..., request_id: _Optional[str] = ..., budget: _Optional[_Union[Budget, _Mapping]] = ..., description: _Optional[_Union[Description, _Mapping]] = ..., acknowledgement: _Optional[_Union[Acknowledgement, _Mapping]] = ..., predictions: _Optional[_Union[Predictions, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class TargetClass(_message.Message):
    __slots__ = ("name", "merges")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MERGES_FIELD_NUMBER: _ClassVar[int]
    name: str
    merges: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., merges: _Optional[_Iterable[str]] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("image", "data")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    image: int
    data: bytes
    def __init__(self, image: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Describe(_message.Message):
    __slots__ = ("purpose", "work")
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    purpose: str
    work: Limits
    def __init__(self, purpose: _Optional[str] = ..., work: _Optional[_Union[Limits, _Mapping]] = ...) -> None: ...

class PutImages(_message.Message):
    __slots__ = ("set", "images")
    SET_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    set: ImageSet
    images: _containers.RepeatedCompositeFieldContainer[Item]
    def __init__(self, set: _Optional[_Union[ImageSet, str]] = ..., images: _Optional[_Iterable[_Union[Item, _Mapping]]] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("scale", "flip")
    SCALE_FIELD_NUMBER: _ClassVar[int]
    FLIP_FIELD_NUMBER: _ClassVar[int]
    scale: float
    flip: bool
    def __init__(self, scale: _Optional[float] = ..., flip: _Optional[bool] = ...) -> None: ...

class Predict(_message.Message):
    __slots__ = ("set", "images", "revision", "views", "logit_step", "normalise")
    SET_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    VIEWS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_STEP_FIELD_NUMBER: _ClassVar[int]
    NORMALISE_FIELD_NUMBER: _ClassVar[int]
    set: ImageSet
    images: _containers.RepeatedScalarFieldContainer[int]
    revision: int
    views: _containers.RepeatedCompositeFieldContainer[View]
    logit_step: float
    normalise: bool
    def __init__(self, set: _Optional[_Union[ImageSet, str]] = ..., images: _Optional[_Iterable[int]] = ..., revision: _Optional[int] = ..., views: _Optional[_Iterable[_Union[View, _Mapping]]] = ..., logit_step: _Optional[float] = ..., normalise: _Optional[bool] = ...) -> None: ...

class PutSupervision(_message.Message):
    __slots__ = ("round", "supervision")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SUPERVISION_FIELD_NUMBER: _ClassVar[int]
    round: int
    supervision: _containers.RepeatedCompositeFieldContainer[Item]
    def __init__(self, round: _Optional[int] = ..., supervision: _Optional[_Iterable[_Union[Item, _Mapping]]] = ...) -> None: ...

class Training(_message.Message):
    __slots__ = ("steps", "batch_size", "crop", "optimiser", "backbone_lr", "head_lr", "momentum", "weight_decay", "jitter", "freeze_batch_norm")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    CROP_FIELD_NUMBER: _ClassVar[int]
    OPTIMISER_FIELD_NUMBER: _ClassVar[int]
    BACKBONE_LR_FIELD_NUMBER: _ClassVar[int]
    HEAD_LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    JITTER_FIELD_NUMBER: _ClassVar[int]
    FREEZE_BATCH_NORM_FIELD_NUMBER: _ClassVar[int]
    steps: int
    batch_size: int
    crop: _containers.RepeatedScalarFieldContainer[int]
    optimiser: str
    backbone_lr: float
    head_lr: float
    momentum: float
    weight_decay: float
    jitter: float
    freeze_batch_norm: bool
    def __init__(self, steps: _Optional[int] = ..., batch_size: _Optional[int] = ..., crop: _Optional[_Iterable[int]] = ..., optimiser: _Optional[str] = ..., backbone_lr: _Optional[float] = ..., head_lr: _Optional[float] = ..., momentum: _Optional[float] = ..., weight_decay: _Optional[float] = ..., jitter: _Optional[float] = ..., freeze_batch_norm: _Optional[bool] = ...) -> None: ...

class LossWeights(_message.Message):
    __slots__ = ("cross_entropy", "positive", "negative")
    CROSS_ENTROPY_FIELD_NUMBER: _ClassVar[int]
    POSITIVE_FIELD_NUMBER: _ClassVar[int]
    NEGATIVE_FIELD_NUMBER: _ClassVar[int]
    cross_entropy: float
    positive: float
    negative: float
    def __init__(self, cross_entropy: _Optional[float] = ..., positive: _Optional[float] = ..., negative: _Optional[float] = ...) -> None: ...

class Refine(_message.Message):
    __slots__ = ("round", "from_step", "to_step", "seed", "training", "loss", "scale", "class_weights")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FROM_STEP_FIELD_NUMBER: _ClassVar[int]
    TO_STEP_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    round: int
    from_step: int
    to_step: int
    seed: int
    training: Training
    loss: LossWeights
    scale: float
    class_weights: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, round: _Optional[int] = ..., from_step: _Optional[int] = ..., to_step: _Optional[int] = ..., seed: _Optional[int] = ..., training: _Optional[_Union[Training, _Mapping]] = ..., loss: _Optional[_Union[LossWeights, _Mapping]] = ..., scale: _Optional[float] = ..., class_weights: _Optional[_Iterable[float]] = ...) -> None: ...

class Close(_message.Message):
    __slots__ = ("share",)
    SHARE_FIELD_NUMBER: _ClassVar[int]
    share: float
    def __init__(self, share: _Optional[float] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("images_left", "steps_left", "renews_at")
    IMAGES_LEFT_FIELD_NUMBER: _ClassVar[int]
    STEPS_LEFT_FIELD_NUMBER: _ClassVar[int]
    RENEWS_AT_FIELD_NUMBER: _ClassVar[int]
    images_left: int
    steps_left: int
    renews_at: int
    def __init__(self, images_left: _Optional[int] = ..., steps_left: _Optional[int] = ..., renews_at: _Optional[int] = ...) -> None: ...

class ClassGroup(_message.Message):
    __slots__ = ("classes",)
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    classes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, classes: _Optional[_Iterable[int]] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("name", "groups", "refines", "limits", "licence")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    REFINES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    LICENCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    groups: _containers.RepeatedCompositeFieldContainer[ClassGroup]
    refines: bool
    limits: Limits
    licence: str
    def __init__(self, name: _Optional[str] = ..., groups: _Optional[_Iterable[_Union[ClassGroup, _Mapping]]] = ..., refines: _Optional[bool] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., licence: _Optional[str] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("images", "longest_side", "logit_step", "predictions_per_image", "steps", "batch_pixels", "disk_bytes")
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    LONGEST_SIDE_FIELD_NUMBER: _ClassVar[int]
    LOGIT_STEP_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_PER_IMAGE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    BATCH_PIXELS_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    images: int
    longest_side: int
    logit_step: float
    predictions_per_image: int
    steps: int
    batch_pixels: int
    disk_bytes: int
    def __init__(self, images: _Optional[int] = ..., longest_side: _Optional[int] = ..., logit_step: _Optional[float] = ..., predictions_per_image: _Optional[int] = ..., steps: _Optional[int] = ..., batch_pixels: _Optional[int] = ..., disk_bytes: _Optional[int] = ...) -> None: ...

class Acknowledgement(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Predictions(_message.Message):
    __slots__ = ("logits", "prototype_sums", "prototype_counts")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    PROTOTYPE_SUMS_FIELD_NUMBER: _ClassVar[int]
    PROTOTYPE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    logits: _containers.RepeatedCompositeFieldContainer[Item]
    prototype_sums: _containers.RepeatedScalarFieldContainer[float]
    prototype_counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, logits: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., prototype_sums: _Optional[_Iterable[float]] = ..., prototype_counts: _Optional[_Iterable[int]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("step", "mean_loss")
    STEP_FIELD_NUMBER: _ClassVar[int]
    MEAN_LOSS_FIELD_NUMBER: _ClassVar[int]
    step: int
    mean_loss: float
    def __init__(self, step: _Optional[int] = ..., mean_loss: _Optional[float] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code",)
    class Code(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INTERNAL: _ClassVar[Failure.Code]
        PROTOCOL_VERSION: _ClassVar[Failure.Code]
        BAD_REQUEST: _ClassVar[Failure.Code]
        SOURCE: _ClassVar[Failure.Code]
        MISSING_STATE: _ClassVar[Failure.Code]
        NOT_FINITE: _ClassVar[Failure.Code]
        DOES_NOT_REFINE: _ClassVar[Failure.Code]
        STORAGE: _ClassVar[Failure.Code]
        UNSIGNED: _ClassVar[Failure.Code]
        POLICY: _ClassVar[Failure.Code]
        AWAITING_APPROVAL: _ClassVar[Failure.Code]
        DECLINED: _ClassVar[Failure.Code]
        PAUSED: _ClassVar[Failure.Code]
    INTERNAL: Failure.Code
    PROTOCOL_VERSION: Failure.Code
    BAD_REQUEST: Failure.Code
    SOURCE: Failure.Code
    MISSING_STATE: Failure.Code
    NOT_FINITE: Failure.Code
    DOES_NOT_REFINE: Failure.Code
    STORAGE: Failure.Code
    UNSIGNED: Failure.Code
    POLICY: Failure.Code
    AWAITING_APPROVAL: Failure.Code
    DECLINED: Failure.Code
    PAUSED: Failure.Code
    CODE_FIELD_NUMBER: _ClassVar[int]
    code: Failure.Code
    def __init__(self, code: _Optional[_Union[Failure.Code, str]] = ...) -> None: ...
