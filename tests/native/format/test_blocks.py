import gguf
import numpy as np
import pytest

from tests.support.commands import output_of
from tools.engine import codebooks

DECODED_BY_GGUF = [gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16, *gguf.quants._type_traits]


@pytest.mark.parametrize("type_", DECODED_BY_GGUF, ids=lambda type_: type_.name)
def test_random_blocks_decode_as_the_gguf_library_decodes_them(build, type_):
    blocks = np.random.default_rng(1).integers(0, 256, (2000, gguf.GGML_QUANT_SIZES[type_][1]), np.uint8)
    got = output_of(build / "lib/dequantize", int(type_), input=blocks.tobytes(), encoding=None, errors=None)
    with np.errstate(invalid="ignore", over="ignore"):
        np.testing.assert_array_equal(np.frombuffer(got, np.float32), gguf.dequantize(blocks, type_).ravel())


def test_the_codebooks_are_those_of_the_gguf_library():
    assert codebooks.TABLE.read_text() == codebooks.render()
