"""Several processes that take one copy of a model from the store between them. It builds on `_core`.

A model's files are cut into numbered pieces. Each piece is fetched by one peer and sent to the others, which check it
and write it to their own caches. After that, each peer reads its tensors from its cache as any load does.

- `peer`: one peer's pieces, whatever carries them.
- `reports`, `group`, `broadcast`, `group_model`: the peers are the ranks of a torch.distributed group.
- `ray_calls`, `ray_node`, `ray_driver`: the peers are the nodes of a Ray cluster. These three import Ray.
- `wire`: carries a piece between two of Ray's nodes over TCP.
"""
