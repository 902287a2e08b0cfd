"""A model's folder: fetching it, and its settings, tokenizer and chat template."""

import contextlib
import datetime
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import huggingface_hub.errors
import jinja2
import jinja2.sandbox
import tokenizers
from lm.paths import local_path

# The class that encodes and decodes differs between tokenizers 0.x and 1.x, and both are in use.
Tokenizer = Any

# What a model may have beside config.json and its weights.
COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "generation_config.json"),
)


def find_folder(name: str, *, weights: bool = True) -> Path:
    """The local folder of that name, or else the folder that the hub's model is fetched into.

    Files are fetched by name, for a mirror of the hub may be unable to list them.
    """
    folder = local_path(name, wanted="a local folder, or a hub name: owner/model")
    if folder.is_dir():
        return folder

    def fetch(file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(name, file))

    def fetch_if_there(file: str) -> Path | None:
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            return fetch(file)
        return None

    try:
        folder = fetch("config.json").parent
        for file in COMPANIONS:
            fetch_if_there(file)
        if weights and not fetch_if_there("model.safetensors"):
            index = read_settings(fetch("model.safetensors.index.json"))
            for shard in sorted(set(index["weight_map"].values())):
                fetch(shard)
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{name!r} is not a folder, and the hub did not give it: {error}"
        ) from None
    return folder


def read_settings(file: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not file.exists():
        return {}
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None


def read_tokenizer(folder: Path) -> Tokenizer:
    file = folder / "tokenizer.json"
    try:
        tokenizer: Tokenizer = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing more specific
        raise ValueError(f"cannot read {file}, the only supported tokenizer: {error}") from None
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def stream_text(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens` as they come. A character may span several of them."""
    seen, shown = [], 0
    for token in tokens:
        seen.append(token)
        text = tokenizer.decode(seen, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
        yield text[shown:]
        shown = max(shown, len(text))


def read_stop_tokens(folder: Path) -> set[int]:
    stop: list[Any] = []
    for name in ("config.json", "generation_config.json"):
        tokens = read_settings(folder / name, optional=True).get("eos_token_id")
        stop += tokens if isinstance(tokens, list) else [tokens]
    return {int(token) for token in stop if token is not None}


def encode_prompt(folder: Path, tokenizer: Tokenizer, prompt: str, *, chat: bool) -> list[int]:
    """With `chat`, the prompt is a user's turn in the model's template, if it has one."""
    settings = read_settings(folder / "tokenizer_config.json", optional=True)
    template = _find_template(folder, settings) if chat else None
    if template is None:
        return tokenizer.encode(prompt).ids
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and token is not None
    }
    # The template is code that came with the model, so it runs in a sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        text = environment.from_string(template).render(
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            tools=None,
            raise_exception=_raise_from_template,
            strftime_now=datetime.datetime.now().strftime,
            **special_tokens,
        )
    except jinja2.TemplateError as error:
        raise ValueError(f"the chat template failed ({error}); --no-chat leaves it out") from None
    return tokenizer.encode(text, add_special_tokens=False).ids


def _find_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        try:
            return file.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} must be saved as UTF-8: {error}") from None
    template = settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _raise_from_template(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
