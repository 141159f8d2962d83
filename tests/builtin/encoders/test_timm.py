import copy

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import fusekit
from fusekit.builtin.encoders.custom_gradients import install_custom_gradients

TINY_MODEL = "test_resnet.r160_in1k"


def load_encoder(values=(), **options):
    encoder = fusekit.create("encoders", "timm", **options)
    encoder.setup(encoder.fit(values))
    encoder.load_pretrained()
    return encoder.eval()


def make_photo(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)).resize(
        (size, size)
    )


def encode_images(encoder, *images):
    return encoder(encoder.collate([encoder.prepare(image) for image in images]))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("model", "size"),
    [
        ("resnet50.a1_in1k", 64),
        ("mobilenetv2_100.ra_in1k", 64),
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 224),
    ],
)
def test_colour_photo_encoding_matches_timm(model, size, frozen):
    reference = timm.create_model(model, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(reference.pretrained_cfg[name]) for name in ("mean", "std"))
    pixels = ((torch.tensor(np.array(make_photo(size))) / 255 - mean) / std).permute(2, 0, 1)[None]
    encoder = load_encoder(model=model, size=size).requires_grad_(not frozen)
    with torch.no_grad():
        torch.testing.assert_close(
            encode_images(encoder, make_photo(size)), reference(pixels), atol=2e-3, rtol=1e-3
        )


def test_greyscale_and_rgb_pages_encode_equally_in_one_batch():
    grey = make_photo(50).convert("L")
    grey_encoding, rgb_encoding = encode_images(
        load_encoder(model=TINY_MODEL, size=32), grey, grey.convert("RGB")
    )
    torch.testing.assert_close(grey_encoding, rgb_encoding)


def test_pixel_statistics_are_fitted_to_training_pages():
    pages = [Image.new("L", (9, 9), 51), Image.new("L", (20, 30), 255)]
    state = fusekit.create("encoders", "timm", model=TINY_MODEL, statistics="data").fit(pages)
    assert (state["mean"], state["std"]) == (pytest.approx([0.6] * 3), pytest.approx([0.4] * 3))


@pytest.mark.parametrize("model", [TINY_MODEL, "vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
def test_band_means_average_to_stage_mean(model):
    unbanded, banded = (
        encode_images(load_encoder(model=model, size=64, stages=2, bands=bands), make_photo(64))
        for bands in (1, 2)
    )
    torch.testing.assert_close(banded.view(1, -1, 2).mean(2), unbanded, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(*banded.view(-1, 2).T)


def test_train_stages_freezes_early_stages():
    encoder = load_encoder(model=TINY_MODEL, size=64, train_stages=1).train()
    before = {name: value.clone() for name, value in encoder.state_dict().items()}
    encode_images(encoder, make_photo(64), make_photo(20)).square().sum().backward()
    torch.optim.SGD(encoder.parameters(), lr=1).step()
    changed = {
        name.split(".")[1] for name, value in encoder.state_dict().items() if not value.equal(before[name])
    }
    assert changed == {"layer4"}


def test_augmentation_is_optional_seeded_and_never_flips():
    page = Image.new("L", (64, 64), 255)
    page.paste(0, (6, 6, 26, 26))
    plain, augmenting = (
        fusekit.create("encoders", "timm", model=TINY_MODEL, size=64, augment=enabled)
        for enabled in (False, True)
    )
    pixels = plain.prepare(page)
    assert plain.augment(pixels, np.random.default_rng(0)) is pixels
    first, repeated, reseeded = (
        augmenting.augment(pixels, np.random.default_rng(seed)) for seed in (0, 0, 1)
    )
    assert (first == repeated).all() and (first != reseeded).any()
    assert first[16, 16] < 64 and first[32:].min() > 192 and first[:, 32:].min() > 192


@pytest.mark.parametrize(("kernel", "size"), [(3, (8, 7)), (5, (9, 12))])
def test_custom_depthwise_gradients_match_torch(kernel, size):
    plain = torch.nn.Conv2d(4, 4, kernel, 2, kernel // 2, groups=4, bias=False)
    install_custom_gradients(custom := copy.deepcopy(plain))
    pixels = torch.randn(2, 4, *size, requires_grad=True)
    gradients = [
        torch.autograd.grad(layer(pixels).square().sum(), (pixels, layer.weight)) for layer in (plain, custom)
    ]
    assert type(custom) is not type(plain)
    torch.testing.assert_close(*gradients)


def test_custom_relu6_matches_torch_and_saves_no_copy():
    plain = torch.nn.ReLU6(inplace=True)
    install_custom_gradients(custom := copy.deepcopy(plain))
    values = torch.arange(-2.0, 9.0, 0.5, requires_grad=True)
    expected, actual = plain(values * 1), custom(values * 1)
    assert actual.equal(expected)
    assert [tensor.data_ptr() for tensor in actual.grad_fn.saved_tensors] == [actual.data_ptr()]
    torch.testing.assert_close(
        *(torch.autograd.grad(output.exp().sum(), values) for output in (expected, actual))
    )
