import pytest

from tests.support.commands import output_of


@pytest.fixture
def compile_c(tmp_path):
    def compiled(source, *flags, compiler=("cc",)):
        (tmp_path / "planted.c").write_text(source)
        output_of(*compiler, "-O2", "-fPIC", tmp_path / "planted.c", *flags, "-o", tmp_path / "planted")
        return tmp_path / "planted"

    return compiled
