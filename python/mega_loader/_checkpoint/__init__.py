"""The checkpoints that `mega_loader.checkpoint` reads. It builds on `_core`, and imports PyTorch.

- `reading`: what the two kinds of checkpoint have in common.
- `weights`: a model in any format that mega loads, or PyTorch's sharded safetensors.
- `distcp`: a folder in the own format of torch.distributed.checkpoint. `archives` finds the tensors in its files, and
  `pickles` reads its pickles without running them.
"""
