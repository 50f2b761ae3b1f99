"""The manual's table of families says what the converter and the engine have."""

import re

from ggsmith._convert.encoders import ENCODERS
from ggsmith._convert.families import FAMILIES
from tests.support.commands import CHECKOUT, GGSMITH, output_of


def rows():
    """The model types of each, and its architectures."""
    table = (CHECKOUT / "docs/models.md").read_text("utf-8").partition("| `model_type` |")[2].partition("\n\n")[0]
    cells = [line.split("|") for line in table.splitlines()[2:]]
    return [(re.findall("`(.*?)`", each[1]), re.findall("`(.*?)`", each[3])) for each in cells]


def test_it_has_each_model_type_once():
    listed = [name for model_types, _ in rows() for name in model_types]
    assert sorted(listed) == sorted(output_of(*GGSMITH, "convert", "--print-supported-models").split())


def test_each_family_has_its_architecture_beside_it():
    architectures_of = {name: architectures for model_types, architectures in rows() for name in model_types}
    for family in (*FAMILIES, *ENCODERS.values()):
        assert family.architecture in architectures_of[family.model_type], family.model_type


def test_its_architectures_are_the_engines():
    sources = "".join(path.read_text("utf-8") for path in CHECKOUT.glob("native/model/families/*.c"))
    in_engine = set(re.findall(r'const gs_family \w+ = \{"(.*?)"', sources))
    assert {name for _, architectures in rows() for name in architectures} == in_engine
