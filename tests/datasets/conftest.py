import pytest
from PIL import Image


@pytest.fixture
def root(tmp_path):
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


@pytest.fixture
def save(root):
    """Call it with a name below `root`, and an image, an array, a grey level or a file's bytes."""

    def write(name, content=0, **options):
        file = root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            file.write_bytes(content)
        elif isinstance(content, int):
            Image.new("L", (4, 4), content).save(file, **options)
        elif isinstance(content, Image.Image):
            content.save(file, **options)
        else:
            Image.fromarray(content).save(file, **options)
        return file

    return write
