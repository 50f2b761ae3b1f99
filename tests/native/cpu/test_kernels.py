from tests.support.commands import output_of


def test_every_step_matches_the_reference(build, variant):
    assert output_of(build / "lib/check-steps", env=variant) == f"{variant['GGSMITH_VARIANT']}: 502 checks, 0 failed\n"


def test_no_step_leaves_its_memory(sanitized_build, variant):
    assert output_of(sanitized_build / "lib/check-steps", env=variant).endswith(", 0 failed\n")
