"""What `run.log_image` makes of each kind of image, read back from the PNG file."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from abreast.media import close_figure, image_fields, text_fields
from tests.callbacks.records import pixels

RGB = np.random.default_rng(0).integers(0, 256, (5, 6, 3), dtype=np.uint8)
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


def shown(image):
    fields = json.loads(json.dumps(image_fields("a", image), allow_nan=False))
    found = pixels(fields["png"])
    assert found.shape[:2] == (fields["height"], fields["width"])
    return found.tolist()


def test_every_layout_and_dtype_gives_the_same_picture():
    forms = [RGB, RGB[None], RGB.transpose(2, 0, 1), RGB / 255, RGB[::-1].copy()[::-1], Image.fromarray(RGB)]
    forms += [CHW, CHW[None], CHW.permute(1, 2, 0), (CHW / 255).requires_grad_(), (CHW / 255).half(), CHW.to_sparse()]
    forms += [(CHW / 255).bfloat16(), np.dstack([RGB / 255, np.ones((5, 6))]), Image.fromarray(RGB).convert("CMYK")]
    assert [shown(form) == RGB.tolist() for form in forms] == [True] * len(forms)
    greys = [RGB[..., 0], RGB[..., :1], CHW[0], CHW[:1], CHW[None, :1], Image.fromarray(RGB[..., 0])]
    assert [shown(form) for form in greys] == [RGB[..., 0].tolist()] * len(greys)


def test_where_both_ends_could_be_channels_a_tensor_is_chw_and_an_array_hwc():
    square = RGB[:3, :3]
    assert shown(square) == square.tolist()
    assert shown(torch.from_numpy(square)) == square.transpose(1, 2, 0).tolist()


@pytest.mark.parametrize(
    ("values", "expected", "scale"),
    [
        ([0.2, 0.4, 0.6], [51, 102, 153], (0, 1)),
        ([-1.0, -0.6, 1.0], [0, 51, 255], (-1, 1)),
        ([0, 1, 5], [0, 51, 255], (0, 5)),
        ([False, True], [0, 255], (0, 1)),
        ([7.0, 7.0], [255, 255], (0, 7)),
        ([-7.0, -7.0], [0, 0], (-7, 0)),
        ([-1e308, -0.6e308, 1e308], [0, 51, 255], (-1e308, 1e308)),
        ([-5e-324, 0.0], [0, 255], (-5e-324, 0)),
        ([math.nan, -math.inf, 2.0, 3.0, 7.0, math.inf], [0, 0, 0, 51, 255, 255], (2, 7)),
        ([math.nan], [0], (0, 1)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_values_outside_0_to_1_are_stretched(values, expected, scale):
    given = np.array([values])
    fields = image_fields("a", torch.from_numpy(given))
    assert pixels(fields["png"]).tolist() == shown(given) == [expected]
    assert (fields["black"], fields["white"]) == scale
    assert fields["non_finite"] == sum(not math.isfinite(value) for value in values)
    np.testing.assert_array_equal(given, [values])


def test_a_batch_is_a_grid_in_reading_order_with_one_scale():
    batch = torch.tensor([0.0, 1, 2, 5, 3]).reshape(5, 1, 1, 1).expand(5, 1, 1, 2)
    gap = [255, 255]
    assert shown(batch) == [
        [0, 0, *gap, 51, 51, *gap, 102, 102],
        gap * 5,
        gap * 5,
        [255, 255, *gap, 153, 153, *gap * 2],
    ]


def test_transparency_and_deep_pil_images_are_kept():
    assert shown(np.array([[[-4.0, 4, 4, 0.2], [4, 4, -4, 1]]])) == [[[0, 255, 255, 51], [255, 255, 0, 255]]]
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([9, 8, 7, 1, 2, 3])
    palette.info["transparency"] = 0
    assert shown(palette) == [[[9, 8, 7, 0], [1, 2, 3, 255]]]
    assert shown(Image.fromarray(np.uint16([[0, 1000, 5000]]))) == [[0, 51, 255]]


def test_a_figure_is_drawn_at_its_own_size_and_closed():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = pyplot.figure(figsize=(0.3, 0.2), dpi=10, facecolor="red")
    assert shown(figure) == [[[255, 0, 0]] * 3] * 2
    close_figure(figure)
    assert not pyplot.fignum_exists(figure.number)
    figure.set_size_inches(5000, 5000)
    with pytest.raises(ValueError, match="50,000 by 50,000 pixels"):
        shown(figure)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.zeros(8, 5, 5), r"shape is \(8, 5, 5\).*images\[:, None\]"),
        (torch.zeros(5), r"shape is \(5,\)"),
        (torch.zeros(0, 3, 5, 5), "empty"),
        (torch.zeros(1).expand(3, 10**6, 10**6), "limit is 16,777,216"),
        (torch.zeros(1).expand(10**9, 1, 2, 2), "limit is 1,024"),
        (torch.zeros(2, 2, dtype=torch.complex64), r"abs\(\)"),
        (torch.zeros(2, 2, device="meta"), "no values"),
        (np.array([["a"]]), "real numbers"),
        ([CHW, CHW], "torch.stack"),
        ("cat.png", "is a str, not a tensor"),
    ],
    ids=range(10),
)
def test_what_is_no_image_is_refused_before_any_copy(image, message):
    with pytest.raises((TypeError, ValueError), match=f"Cannot log the image 'a'.*{message}"):
        image_fields("a", image)


def test_names_and_texts_are_checked():
    assert text_fields("\ud800", "a\udfff") == {"name": "\\ud800", "text": "a\\udfff"}
    for name, text, message in [
        ("", "", "1 to 200"),
        (CHW, "", "name"),
        ("a", 5, "str"),
        ("a", "x" * 100_001, "limit"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            text_fields(name, text)
