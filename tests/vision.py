"""The packages and files of the models that the tests fuse."""

import pytest


def package(name):
    """`torchvision`, `timm` or `transformers`, or the test is skipped."""
    return pytest.importorskip(name)


def download(repository, file):
    """The file's path. The test is skipped if it is not cached and cannot be downloaded."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"{repository}/{file} cannot be downloaded: {error}")
