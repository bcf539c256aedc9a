"""The hardware is mocked, so that the results do not depend on the machine."""

import warnings
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from ucda.common.errors import UserError
from ucda.common.models.device import CPU_FLOAT32, Device, select_device

OLD_DRIVER_MESSAGE = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.fixture
def mock_hardware(monkeypatch):
    def set_hardware(gpu_count, has_bfloat16=True):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)

    return set_hardware


@pytest.mark.parametrize(
    ("name", "gpu_count", "has_bfloat16", "expected_device", "expected_kind"),
    [
        ("auto", 0, False, CPU_FLOAT32, "cpu-float32"),
        ("auto", 0, True, Device(torch.device("cpu"), True), "cpu-bfloat16"),
        ("auto", 1, True, Device(torch.device("cuda"), True), "cuda"),
        ("cpu", 1, False, CPU_FLOAT32, "cpu-float32"),
        ("cpu", 1, True, Device(torch.device("cpu"), True), "cpu-bfloat16"),
        ("cpu-float32", 1, True, CPU_FLOAT32, "cpu-float32"),
        ("cuda", 1, False, Device(torch.device("cuda"), False), "cuda"),
        (" CUDA:3 ", 4, True, Device(torch.device("cuda:3"), True), "cuda"),
        (torch.device("cuda", 0), 1, True, Device(torch.device("cuda:0"), True), "cuda"),
    ],
)
def test_select_device_resolves_name_and_device_name_round_trips(
    mock_hardware, name, gpu_count, has_bfloat16, expected_device, expected_kind
):
    mock_hardware(gpu_count, has_bfloat16)
    device = select_device(name)
    assert device == expected_device
    assert device.kind == expected_kind
    assert select_device(device.name) == device


def test_device_name_round_trips_on_real_hardware():
    device = select_device()
    assert select_device(device.name) == device


@pytest.mark.parametrize("name", ["gpu", "cuda:-1", "cuda:01", ""])
def test_unknown_device_name_is_rejected(name):
    with pytest.raises(UserError, match=f"'{name}', expected auto, cpu, cpu-float32, cuda or cuda:N"):
        select_device(name)


@pytest.mark.parametrize(
    ("name", "gpu_count", "alternatives"),
    [("cuda", 0, "cpu"), ("cuda:3", 0, "cpu"), ("cuda:3", 3, "cuda:0 to cuda:2, or cpu")],
)
def test_cuda_device_is_rejected_when_too_few_gpus_are_visible(mock_hardware, name, gpu_count, alternatives):
    mock_hardware(gpu_count)
    with pytest.raises(
        UserError, match=f"'{name}', but PyTorch sees {gpu_count} CUDA GPUs. Use {alternatives}"
    ):
        select_device(name)


@pytest.mark.parametrize("is_first_call", [True, False])
def test_unusable_driver_raises_user_error_unless_gpus_are_hidden(monkeypatch, is_first_call):
    def is_available():
        if is_first_call:
            warnings.warn(f"CUDA initialization: {OLD_DRIVER_MESSAGE}", stacklevel=1)
        return False

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(OLD_DRIVER_MESSAGE)))
    with pytest.raises(UserError, match=r"(?s)too old.*CUDA_VISIBLE_DEVICES"):
        select_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_device().torch_device.type == "cpu"


def test_batch_by_size_preserves_order_and_batches_only_equal_sizes():
    sizes = [(8, 8)] * 3 + [(8, 9)] + [(4096, 4096)] * 2 + [(8, 8)]
    batches = list(CPU_FLOAT32.batch_by_size(range(len(sizes)), sizes.__getitem__))
    assert batches == [[0, 1, 2], [3], [4], [5], [6]]
