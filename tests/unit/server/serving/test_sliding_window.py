from hypothesis import given
from hypothesis import strategies as st

from ucda.server.serving.sliding_window import _list_windows


@given(st.integers(1, 3000), st.integers(64, 1024))
def test_windows_output_each_pixel_once_from_inside_their_input(length, side):
    pixels = range(length)
    windows = _list_windows(length, side)
    outputs = [pixels[window.input_slice][window.relative_output_slice] for window in windows]
    assert [pixel for output in outputs for pixel in output] == list(pixels)
    assert all(len(pixels[window.input_slice]) == min(length, side) for window in windows)
