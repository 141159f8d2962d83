import torch

import fusekit
from fusekit.testing import check_fusion


def test_passes_contract_check():
    check_fusion("bilinear", rank=16)


def test_output_adds_product_of_present_branches():
    fusion = fusekit.create("fusions", "bilinear", widths={"image": 1, "text": 1}, rank=1)
    for projection, factor in zip(fusion.projections, (0.5, -0.2), strict=True):
        torch.nn.init.constant_(projection.bias, torch.tensor(factor).atanh())
    encodings = {"image": torch.zeros(2, 1), "text": torch.zeros(2, 1)}
    present = {"image": torch.tensor([True, True]), "text": torch.tensor([True, False])}
    torch.testing.assert_close(fusion(encodings, present), torch.tensor([[0.5 - 0.2 - 0.1], [0.5]]))
