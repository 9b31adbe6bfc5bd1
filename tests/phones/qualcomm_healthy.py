"""A healthy int8 model on Qualcomm's HTP: its output is within one step of the simulation."""

import torch


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 1)
    ).eval(), (torch.randn(1, 3, 16, 16),)


def quantizer():
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer

    return QnnQuantizer()


def lower(exported):
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils as u

    spec = u.generate_qnn_executorch_compiler_spec(
        QcomChipset.SM8650, u.generate_htp_compiler_spec(use_fp16=False)
    )
    return u.to_edge_transform_and_lower_to_qnn(exported, None, spec)
