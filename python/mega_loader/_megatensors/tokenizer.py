"""A model's tokenizer, from its own files or from its metadata."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core.arguments import Settings, Source, one_source
from .._core.errors import InvalidFormatError, NoTokenizerError, UnsupportedError
from .._core.frameworks import require
from .._core.session import Session
from .metadata import merged_metadata

if TYPE_CHECKING:
    from typing_extensions import Unpack

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken", "source.spm")
_SPECIAL = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_COPY_HINT = "put the original model's tokenizer.json and tokenizer_config.json beside the weights"


def load_tokenizer(filename: Source, *, framework: str | None = None, **settings: Unpack[Settings]) -> Any:
    """A `transformers` tokenizer, from the model's tokenizer files, else rebuilt from MEGA's `tokenizer.*` keys.

    It reads no weights and runs no code that comes with the model. `framework` has no effect.
    """
    source = one_source(filename)
    transformers = require("transformers", "`load_tokenizer`")
    with Session(settings) as loader:
        companions = loader.companions(source)
        for folder in (companions, companions / "tokenizer"):
            if any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
                return _from_files(transformers, folder)
        metadata = merged_metadata(loader.open([source]))
    if "tokenizer.model" in metadata and metadata.get("tokenizer.tokens"):
        return _from_keys(transformers, metadata)
    if "tokenizer.ggml.model" in metadata:
        # GGUF only names its rules for splitting text, and a guess at them would give wrong ids in silence.
        raise UnsupportedError("the model's tokenizer is only in GGUF's metadata, which cannot be rebuilt", _COPY_HINT)
    raise NoTokenizerError("the model has no tokenizer files and no `tokenizer.*` metadata", _COPY_HINT)


def _from_files(transformers: Any, folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises this very class.
        if "trust_remote_code" in str(error):
            hint = "if you trust it, call AutoTokenizer.from_pretrained(prefetch(source), trust_remote_code=True)"
            raise UnsupportedError("the tokenizer needs code that comes with the model", hint) from None
        kind = UnsupportedError if isinstance(error, ImportError) else InvalidFormatError
        message = f"transformers cannot load the tokenizer in `{folder}`: {error}"
        raise kind(message, "check its files, and that transformers has the packages that it asks for") from error


def _from_keys(transformers: Any, metadata: dict[str, Any]) -> Any:
    tokenizers = require("tokenizers", "`load_tokenizer`")
    kind, splitter = metadata["tokenizer.model"], metadata.get("tokenizer.pre_tokenizer", "whitespace")
    if kind not in ("bpe", "wordlevel") or splitter not in ("bytelevel", "whitespace", ""):
        raise UnsupportedError(f"a `{kind}` tokenizer that splits by `{splitter}` cannot be rebuilt", _COPY_HINT)
    try:
        tokens, special = metadata["tokenizer.tokens"], _special_tokens(metadata)
        if not isinstance(tokens, list):
            raise TypeError("`tokenizer.tokens` is not a list")
        vocabulary, unknown = {token: place for place, token in enumerate(tokens)}, special.get("unk_token")
        if kind == "bpe":
            merges = [tuple(merge.split(" ")) for merge in metadata.get("tokenizer.merges", [])]
            tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token=unknown))
        else:
            tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=unknown))
        if splitter == "bytelevel":
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
            tokenizer.decoder = tokenizers.decoders.ByteLevel()
        elif splitter == "whitespace":
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    except Exception as error:  # `tokenizers` raises this very class.
        raise InvalidFormatError(f"the model's `tokenizer.*` metadata is not valid: {error}", _COPY_HINT) from error


def _special_tokens(metadata: dict[str, Any]) -> dict[str, str]:
    special = {}
    for ours, theirs in _SPECIAL.items():
        token, place = metadata.get(f"tokenizer.{ours}_token"), metadata.get(f"tokenizer.{ours}_token_id", -1)
        if not token and 0 <= place < len(metadata["tokenizer.tokens"]):
            token = metadata["tokenizer.tokens"][place]
        if token:
            special[theirs] = token
    return special
