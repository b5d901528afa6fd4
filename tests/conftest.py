import os

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def download():
    """Loads a pretrained model. Offline the test is skipped, except in CI."""

    def load(loader, *args):
        try:
            return loader(*args)
        except OSError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"the pretrained model cannot be downloaded: {error}"[:200])

    return load
