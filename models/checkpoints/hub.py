"""Downloads from the Hugging Face hub only what an export needs."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, errors, snapshot_download

from hloserve.common.errors import HloserveError
from hloserve.models.architectures import read_config
from hloserve.models.checkpoints.encoder_model import is_encoder, read_encoder
from hloserve.models.checkpoints.gguf_names import gguf_choices, part_names, projector_among
from hloserve.models.checkpoints.layout import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, TEXT_FILES
from hloserve.models.checkpoints.locate import downloaded_source, hub_gguf
from hloserve.models.checkpoints.quantized import read_scheme
from hloserve.models.checkpoints.sentence_files import module_files
from hloserve.models.checkpoints.weight_files import no_weights_error, shard_names


def download_text_files(repo_id: str) -> Path:
    return download_files(repo_id, TEXT_FILES)


def download_checkpoint(repo_id: str, revision: str | None = None) -> Path:
    """Returns the snapshot's folder, or its GGUF file. With no network, an earlier one serves."""
    if gguf := hub_gguf(repo_id):
        return downloaded_source(repo_id, revision) or _download_gguf(*gguf, revision)
    download = partial(download_files, repo_id, revision=revision)
    folder = download(TEXT_FILES)
    if not (folder / CONFIG_FILE).exists():
        raise HloserveError(
            f"{repo_id} has no {CONFIG_FILE}; if it is GGUF, add a type, as in {repo_id}:Q4_K_M, "
            "and if it is an adapter, give it as --lora_modules"
        )
    if is_encoder(folder):  # refuse now, rather than after gigabytes
        read_encoder(download([CONFIG_FILE, *module_files(folder)]))
    else:
        read_config(folder / CONFIG_FILE)
        read_scheme(folder / CONFIG_FILE)
    is_sharded = (folder / INDEX_FILE).exists()
    folder = download(shard_names(folder / INDEX_FILE) if is_sharded else [SINGLE_FILE])
    if not is_sharded and not (folder / SINGLE_FILE).exists():
        raise no_weights_error(repo_id, _file_names(repo_id, revision))
    return folder


def _download_gguf(repo_id: str, type: str, revision: str | None) -> Path:
    names = _file_names(repo_id, revision)
    if len(choices := gguf_choices(names, type)) != 1:
        raise HloserveError(
            f"{repo_id} has {len(choices)} GGUF files of type {type}; after the colon, give the "
            f"end of one file's name: {', '.join(choices or gguf_choices(names)) or 'it has none'}"
        )
    files = filter(None, (*part_names(choices[0]), projector_among(names, choices[0])))
    return download_files(repo_id, list(files), revision) / choices[0]


def download_files(repo_id: str, names: Sequence[str], revision: str | None = None) -> Path:
    with _explained(repo_id, revision):
        patterns = [glob.escape(name) for name in names]
        return Path(
            snapshot_download(repo_id, revision=revision, allow_patterns=patterns)
        ).resolve()


def _file_names(repo_id: str, revision: str | None) -> list[str]:
    with _explained(repo_id, revision):
        return HfApi().list_repo_files(repo_id, revision=revision)


@contextmanager
def _explained(repo_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise HloserveError(
            f"{repo_id} has no revision {revision or 'main'!r}; give one of its branches, tags or "
            "commits"
        ) from error
    except errors.GatedRepoError as error:
        raise HloserveError(
            f"{repo_id} is gated; accept its terms at https://huggingface.co/{repo_id}, then run "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise HloserveError(
            f"the model {repo_id} is neither a folder nor on the Hugging Face hub; check the "
            "spelling, or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # the client passes on the errors of its several transports
        cause = str(error).strip().partition("\n")[0]
        raise HloserveError(
            f"the model {repo_id} is not a folder, and downloading it failed ({cause}); check "
            "the spelling, the network and HF_HUB_OFFLINE"
        ) from error
