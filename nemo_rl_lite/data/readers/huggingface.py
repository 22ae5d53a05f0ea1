"""Opens Hugging Face datasets, from the hub or from a folder. `key` is data.train or data.validation throughout.

`datasets` takes seconds to import, so it is imported only where it is used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from nemo_rl_lite.config.data import DataSource
from nemo_rl_lite.utils.compat.datasets import fingerprint, without_download_counts
from nemo_rl_lite.utils.errors import InputError, summarize


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    import datasets

    were_disabled = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if not were_disabled:
            datasets.enable_progress_bars()


def _split_name(key: str, source: DataSource) -> str:
    return source.split or key.removeprefix("data.")


def saved_dataset_files(key: str, folder: Path, source: DataSource) -> list[Path]:
    """Lists the Arrow files in a folder that `save_to_disk` wrote. Any other folder has none.

    Files rather than the table, so that errors name the file and the cache notices any change to it.
    """
    import datasets

    try:
        with _without_progress_bars():
            dataset = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except FileNotFoundError as error:
        if error.filename:  # one of its files; with no name, the folder is not a saved dataset
            raise InputError(f"{error.filename}: no such file") from None
        return []
    except Exception as error:  # each damaged file raises its own kind
        raise InputError(f"{key}.data_path: {folder} is not as save_to_disk writes it: {summarize(error)}") from None
    if isinstance(dataset, datasets.DatasetDict):
        split = _split_name(key, source)
        if split not in dataset:
            raise InputError(f"{key}.split: the dataset has no split {split!r}; it has {', '.join(dataset)}")
        dataset = dataset[split]
        folder = folder / split
    return [folder / Path(file["filename"]).name for file in dataset.cache_files]  # under the path as it was typed


def load_hub_dataset(key: str, source: DataSource) -> tuple[pa.Table, str]:
    """Loads one split, and returns its memory-mapped table and a fingerprint of its content."""
    split = _split_name(key, source)
    try:
        import datasets

        with _without_progress_bars(), without_download_counts():
            dataset = datasets.load_dataset(source.dataset_name, source.subset, split=split)
    except Exception as error:  # the hub's client and each format's builder raise their own kinds
        raise InputError(
            f"{key}.dataset_name: the split {split!r} of {source.dataset_name!r} cannot be loaded: {summarize(error)}"
        ) from None
    return dataset.data.table, fingerprint(dataset)
