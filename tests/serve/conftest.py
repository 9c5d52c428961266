import shutil

import pytest

from tests.support.parrot import save_parrot


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder that holds the models `parrot` and `twin`."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(save_parrot(folder / "parrot"), folder / "twin")
    return folder
