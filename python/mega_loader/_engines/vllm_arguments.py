"""Rewrites vLLM's `EngineArgs`, so that it finds local folders where the user has given URLs."""

from __future__ import annotations

import fnmatch
import os
from typing import Any

from .._core.errors import InvalidArgumentError
from .._core.urls import at_revision, without_secrets
from .outline import Origin, Outline, fetch_companions
from .serving import Options, is_url, source_for

# Keys of `--model-loader-extra-config`, beside the settings.
OUR_KEYS = ("source", "adapters")
VLLMS_KEYS = ("enable_weights_track",)


def rewrite_arguments(args: Any, options: Options) -> list[Outline]:
    """Opens and pins the model and its draft, and returns them."""
    if isinstance(args.hf_token, str):
        # vLLM's workers inherit it.
        os.environ["HF_TOKEN"] = args.hf_token
    outlines = [_rewrite_model(args, options)]
    if draft := _rewrite_draft(args, options):
        outlines.append(draft)
    if not _reads_only_a_part(args):
        for outline in outlines:
            outline.start_download()
    return outlines


def _rewrite_model(args: Any, options: Options) -> Outline:
    given = str(args.model)
    revision = options.extra.get("revision")
    if source := options.extra.get("source"):
        origin = Origin(str(source), revision, config_source=at_revision(source_for(given), args.revision))
    else:
        prefers_consolidated = args.config_format != "hf" and not _is_ignored(args, "consolidated.safetensors")
        revision = args.revision if revision is None else revision
        origin = Origin(source_for(given), revision, prefers_consolidated=prefers_consolidated)
    outline = options.pin(origin)
    if not origin.is_local and (ignored := [name for name in outline.shard_names if _is_ignored(args, name)]):
        message = f"--ignore-patterns rules out `{min(ignored)}`, which mega has chosen"
        raise InvalidArgumentError(message, "name the weight file or the index that you want in the URL")

    args.model = outline.path
    args.served_model_name = args.served_model_name or (without_secrets(given) if is_url(given) else given)
    has_own_revision = args.tokenizer_revision not in (None, args.revision)
    tokenizer = args.tokenizer or given
    if tokenizer == given and not has_own_revision:
        args.tokenizer = outline.path
        args.tokenizer_revision = None
    elif is_url(tokenizer):
        args.tokenizer = str(fetch_companions(tokenizer, options.reading, args.tokenizer_revision))
        args.tokenizer_revision = None
    else:
        args.tokenizer = tokenizer
    if args.hf_config_path and is_url(args.hf_config_path):
        args.hf_config_path = str(fetch_companions(args.hf_config_path, options.reading))
    if is_url(given):
        # vLLM would ask the hub for a separate tokenizer or config at this revision.
        args.revision = None
    return outline


def _rewrite_draft(args: Any, options: Options) -> Outline | None:
    """A name on the hub is left to vLLM, which also takes words such as `ngram` there. mega still loads its weights."""
    config = dict(args.speculative_config or {})
    name = config.get("model") or getattr(args, "spec_model", None)
    if not isinstance(name, str) or not (is_url(name) or os.path.isdir(name)) or config.get("draft_load_config"):
        return None
    outline = options.pin(Origin(name, config.pop("revision", None)))
    if config.get("model"):
        config["model"] = outline.path
    else:
        args.spec_model = outline.path
    args.speculative_config = config or None
    return outline


def _is_ignored(args: Any, name: str) -> bool:
    patterns = [args.ignore_patterns] if isinstance(args.ignore_patterns, str) else args.ignore_patterns or []
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _reads_only_a_part(args: Any) -> bool:
    """Whether this node's workers may need only some of the weights, so that fetching them all would slow them down."""
    uses_ray = "ray" in (args.distributed_executor_backend, args.data_parallel_backend)
    has_remote_replicas = args.data_parallel_size_local not in (None, args.data_parallel_size)
    stages_span_nodes = args.pipeline_parallel_size > 1 and (args.nnodes > 1 or uses_ray)
    experts_span_nodes = args.enable_ep_weight_filter and (args.nnodes > 1 or uses_ray or has_remote_replicas)
    return bool(stages_span_nodes or experts_span_nodes or args.mm_encoder_only)
