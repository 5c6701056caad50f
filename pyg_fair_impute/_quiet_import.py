"""Import PyG without its ``torch.jit.script`` warning, which the command would always print."""

import warnings

import torch  # noqa: F401  (the block below would discard the warning filters that it sets)

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "`torch.jit.script`")
    import torch_geometric  # noqa: F401
